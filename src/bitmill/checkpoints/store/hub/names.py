"""A model's name on the hub, as people type or paste it, and which of a repository's files it means."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote

from bitmill.base.errors import FormatError
from bitmill.checkpoints.gguf.file import part_names, whole_models
from bitmill.checkpoints.gguf.file_names import most_sensible

_MODEL_FILE = re.compile(r".*\.(gguf|safetensors|onnx)", re.IGNORECASE)
_SITE = re.compile(r"(?:(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/|hf://)(?P<rest>[^?#]*).*", re.IGNORECASE)
_REVISION = r"refs/(?:pr|convert)/[\w.-]+|\w[\w.+-]*"
_PATH = r"(?P<path>(?:/\w[\w.+=, ()-]*)*)"
_REPOSITORY = r"(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)"
_PAGE = re.compile(rf"{_REPOSITORY}/(?:blob|resolve|tree)/(?P<revision>{_REVISION}){_PATH}(?P<type>)", re.ASCII)
_NAME = re.compile(rf"{_REPOSITORY}(?:@(?P<revision>{_REVISION}))?{_PATH}(?::(?P<type>[\w.-]+))?", re.ASCII)


@dataclass(frozen=True)
class HubName:
    repository: str
    revision: str | None = None
    path: str = ""  # A file or a folder in the repository.
    type: str | None = None  # A GGUF file's, such as Q4_K_M.

    @classmethod
    def parse(cls, text: str, revision: str | None = None) -> Self | None:
        address = _SITE.fullmatch(text := text.strip())
        text = (unquote(address["rest"]) if address else text).rstrip("/")
        if not (match := _PAGE.fullmatch(text) or _NAME.fullmatch(text)):
            return None
        path = match["path"].lstrip("/")
        is_on_hub = address or match["revision"] or match["type"]
        # A mistyped path is not sent to the hub: models/m.gguf, or data/models/llama.
        if not is_on_hub and bool(_MODEL_FILE.fullmatch(text)) != bool(path):
            return None
        if revision is not None and not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", revision):
            raise ValueError(f"revision must be a branch, a tag or a commit, not {revision!r}.")
        if revision and match["revision"] not in (None, revision):
            raise ValueError(f"{text} names the revision {match['revision']}, and revision is {revision!r}. Give one.")
        return cls(match["repository"], revision or match["revision"], path, match["type"] or None)

    @property
    def file(self) -> str | None:
        return self.path if _MODEL_FILE.fullmatch(self.path) else None

    @property
    def folder(self) -> str:
        """Empty, or ending in a slash."""
        folder = self.path.rpartition("/")[0] if self.file else self.path
        return f"{folder}/" if folder else ""

    def within(self, files: Mapping[str, int]) -> dict[str, int]:
        """Returns the repository's files that are in this name's folder, by their paths from there."""
        return {file.removeprefix(self.folder): size for file, size in files.items() if file.startswith(self.folder)}

    def gguf_among(self, files: Mapping[str, int]) -> str:
        """The one that this name means, if it names no file. Each comes with its size."""
        models = whole_models(file for file in files if file.lower().endswith(".gguf"))
        # Unsloth's UD-Q4_K_M is another type than Q4_K_M.
        of_type = rf"(^|[-_./])(?<!UD-){re.escape(self.type or '')}(-\d{{5}}-of-\d{{5}})?(\.gguf$|/)"
        chosen = [file for file in models if not self.type or re.search(of_type, file, re.IGNORECASE)]
        if not chosen and self.type:
            chosen = [file for file in models if re.search(of_type.replace("(?<!UD-)", ""), file, re.IGNORECASE)]
        if len(chosen) == 1:
            return chosen[0]
        sizes = {file: sum(files.get(part, 0) for part in part_names(file)) for file in chosen}
        if not self.type and (sensible := most_sensible(sizes)):
            return sensible
        if not models:
            wanted = "GGUF files" if self.type else "safetensors, PyTorch or GGUF weights"
            raise FormatError(f"{self.repository} has no {wanted}.")
        problem = "several GGUF files" if chosen else f"no GGUF file of type {self.type}"
        raise FormatError(
            f"{self.repository} has {problem}. Name one as {self.repository}:TYPE or {self.repository}/FILE: "
            f"{', '.join((chosen or models)[:40])}."
        )
