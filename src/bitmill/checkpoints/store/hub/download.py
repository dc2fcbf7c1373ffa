"""Fetches the files that a name means, the small ones first."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from bitmill.base.config import Config
from bitmill.base.errors import FormatError
from bitmill.base.model_files import ADAPTER_WEIGHTS, IMAGE_PROCESSOR_FILES, ModelFile
from bitmill.checkpoints.gguf.file import part_names, whole_models
from bitmill.checkpoints.gguf.file_names import gguf_type, projector_for
from bitmill.checkpoints.gguf.header import MAX_HEADER_BYTES, keys_of
from bitmill.checkpoints.safetensors.file import INDEX, PYTORCH, WHOLE, shard_names
from bitmill.checkpoints.safetensors.quantization_config import read_quantization
from bitmill.checkpoints.store.hub import snapshots
from bitmill.checkpoints.store.hub.names import HubName
from bitmill.checkpoints.store.hub.sizes import Planned
from bitmill.checkpoints.stored.tensors import MANIFEST
from bitmill.models import TOWERS
from bitmill.text.tokenizers import ranks

Vet = Callable[[Config], object]
Announce = Callable[[Planned], object]

_OF_MODULES = re.compile(
    r"[^/]*Pooling[^/]*/config\.json|[^/]*Dense[^/]*/(config\.json|model\.safetensors|pytorch_model\.bin)"
)


class Unreachable(Exception):
    @property
    def advice(self) -> str:
        status = getattr(getattr(self.__cause__, "response", None), "status_code", 0)
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            return "It has had too many requests from here. Wait a few minutes, or run `hf auth login`."
        return "Try again later." if status >= 500 else "Check the spelling and the connection."


def download(
    name: HubName, commit: str | None, vet: Vet, announce: Announce = lambda planned: None, *, as_adapter: bool = False
) -> Path:
    """`commit` is that of a download to finish."""
    with _explaining(name, commit):
        started = _Download(name, commit, announce)
        return started.fetch_adapter() if as_adapter else started.fetch_model(vet)


def download_for_tower(name: HubName, announce: Announce) -> None:
    """`name` has a commit, and a GGUF model's file."""
    with _explaining(name, name.revision):
        _Download(name, name.revision, announce).fetch_for_tower()


@contextmanager
def _explaining(name: HubName, commit: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise PermissionError(
            f"{name.repository} is gated. Accept its terms on its Hugging Face page, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError as error:
        if commit:
            raise Unreachable from error
        raise FileNotFoundError(f"{name.repository} has no branch, tag or commit {name.revision!r}.") from None
    except errors.RepositoryNotFoundError as error:
        if commit:
            raise Unreachable from error
        raise FileNotFoundError(
            f"There is no folder or Hugging Face model {name.repository!r}. "
            "Check the spelling; if it is private, run `hf auth login`."
        ) from None
    except Exception as error:
        # The client lets through the errors of its HTTP library, which has changed with its version.
        is_remote = type(error).__module__.startswith(("http", "huggingface_hub"))
        if not is_remote:
            raise
        raise Unreachable(str(error.__cause__ or error).strip().partition("\n")[0]) from error


class _Download:
    def __init__(self, name: HubName, commit: str | None, announce: Announce) -> None:
        from huggingface_hub import RepoFile, list_repo_tree

        self._name = name
        self._revision = commit or name.revision
        self._announce = announce
        tree = list_repo_tree(name.repository, revision=self._revision, recursive=True)
        self._files = name.within({each.path: each.size for each in tree if isinstance(each, RepoFile)})
        self._snapshot = Path()

    def fetch_model(self, vet: Vet) -> Path:
        name = self._name
        files = self._files
        file = name.file and name.file.removeprefix(name.folder)
        if file and file not in files:
            raise FileNotFoundError(f"{name.repository} has no file {name.file}.")
        has_safetensors = any("/" not in each and ".safetensors" in each.lower() for each in files)
        is_only_pytorch = any(map(PYTORCH.fullmatch, files)) and not any(each.endswith(".gguf") for each in files)
        if ModelFile.ADAPTER_CONFIG in files and not file and not name.type:
            raise FormatError(f"{name.repository} is an adapter. Give it as adapter= or --adapter, beside its model.")
        if not file and (name.type or not (has_safetensors or is_only_pytorch)):
            file = name.gguf_among(files)
        if file and file.lower().endswith(".gguf"):
            return self._fetch_gguf(part_names(file), vet)

        settings = self._fetch_all(each for each in ModelFile if each in files)
        self._fetch_all(each for each in files if _OF_MODULES.fullmatch(each))
        if ModelFile.TOKENIZER not in files:
            self._fetch_all(each for each in (ranks.TEKKEN, ranks.TIKTOKEN) if each in files)
        type = None
        if ModelFile.CONFIG in files and MANIFEST not in files:
            vet(config := Config.read(self._fetch(ModelFile.CONFIG)))
            if config.entries.get("model_type") in TOWERS:
                self._fetch_processor_settings()
            type = config.entries.get("dtype") or config.entries.get("torch_dtype") or "bfloat16"
        if settings and read_quantization(settings[0].parent).keys() & {"quant_method", "bits"}:
            type = None
        # An ONNX model keeps its weights in files that are named after it.
        weights = [each for each in files if each.startswith(file)] if file else self._shards()
        self._fetch_weights(weights, name.repository, type)
        self._record_absent([*ModelFile, INDEX])
        return self._snapshot / name.folder / (file or "")

    def fetch_adapter(self) -> Path:
        name = self._name
        if ModelFile.ADAPTER_CONFIG not in self._files:
            return self._fetch(name.gguf_among(self._files))
        self._fetch(ModelFile.ADAPTER_CONFIG)
        self._fetch_all([each for each in ADAPTER_WEIGHTS if each in self._files][:1])
        return self._snapshot / name.folder

    def fetch_for_tower(self) -> None:
        file = (self._name.file or "").removeprefix(self._name.folder)
        if not file.lower().endswith(".gguf"):
            self._fetch(ModelFile.CONFIG)
            self._fetch_processor_settings()
            return
        ggufs = [each for each in self._files if each.lower().endswith(".gguf")]
        if projector := projector_for(file, ggufs, whole_models(ggufs)):
            self._fetch_weights([projector], self._name.folder + projector, None)

    def _fetch_processor_settings(self) -> None:
        self._fetch_all(each for each in IMAGE_PROCESSOR_FILES if each in self._files)
        self._record_absent([*IMAGE_PROCESSOR_FILES])

    def _shards(self) -> list[str]:
        shards = shard_names(self._files, lambda: self._fetch(INDEX))
        if missing := [shard for shard in shards if shard not in self._files]:
            raise FormatError(f"{self._name.repository} lacks {missing[0]}, which its index lists. Use another copy.")
        return shards

    def _fetch_gguf(self, parts: list[str], vet: Vet) -> Path:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        url = hf_hub_url(self._name.repository, self._name.folder + parts[0], revision=self._revision)
        headers = build_hf_headers() | {"Range": f"bytes=0-{MAX_HEADER_BYTES - 1}"}
        content = bytearray()
        with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
            hf_raise_for_status(response)
            chunks = response.iter_bytes()

            def read(start: int, nbytes: int) -> bytes:
                while len(content) < start + nbytes and (chunk := next(chunks, b"")):
                    content.extend(chunk)
                return bytes(content[start : start + nbytes])

            keys = keys_of(self._files.get(parts[0], 0), read)
        if "general.architecture" in keys:
            vet(Config(f"{self._name.repository}/{parts[0]}", keys))
        first, *_ = self._fetch_weights(parts, self._name.folder + parts[0], gguf_type(parts[0]))
        if not self._name.file and not self._name.type:  # The repository has only GGUF files.
            self._record_absent([WHOLE, INDEX])
        return first

    def _fetch_weights(self, files: list[str], name: str, type: str | None) -> list[Path]:
        sizes = {file: self._files.get(file, 0) for file in files}
        if missing := sum(
            size for file, size in sizes.items() if not snapshots.holds(self._name, self._revision, file)
        ):
            snapshots.require_room(name, missing)
            self._announce(Planned.of(name, sum(sizes.values()), missing, type))
        return self._fetch_all(files)

    def _fetch(self, file: str) -> Path:
        """The first file settles the commit of all the others."""
        from huggingface_hub import hf_hub_download

        full = self._name.folder + file
        path = Path(hf_hub_download(self._name.repository, full, revision=self._revision))
        snapshots.record_download(path)
        self._snapshot = path.parents[full.count("/")]
        self._revision = self._snapshot.name
        return path

    def _fetch_all(self, files: Iterable[str]) -> list[Path]:
        return list(map(self._fetch, files))

    def _record_absent(self, files: list[str]) -> None:
        snapshots.record_absent(self._snapshot, [self._name.folder + each for each in files if each not in self._files])


def mend(name: HubName) -> list[Path]:
    """Downloads again each file whose content is not what its blob is named for, and returns those."""
    from huggingface_hub import hf_hub_download

    cached = snapshots.current(name) or snapshots.any_other(name)
    damaged = snapshots.damaged_files(name, cached) if cached else {}
    for file, path in damaged.items():
        assert cached
        try:
            hf_hub_download(name.repository, file, revision=cached.commit, force_download=True)
        except Exception as error:  # The client lets through the errors of its HTTP library.
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise OSError(f"{path} is damaged, and Hugging Face did not provide it again ({reason}).") from None
    return list(damaged.values())
