"""What sentence-transformers' files say about turning a text into one vector.

They become the entry `sentence_embedding` of the model's config, and so stay with a model that is saved.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitmill.base import checks
from bitmill.base.config import Config
from bitmill.base.errors import FormatError
from bitmill.base.files import file_beside, read_json, read_text
from bitmill.base.model_files import ModelFile

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
_OLDER_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_AVERAGES = ("cls", "mean", "weightedmean", "lasttoken")  # A linear map may as well come before these.
_KEY = "sentence_embedding"
# The tensors show these, or they are about versions, scoring, and how that library calls transformers.
_HARMLESS = """
    *embedding_dimension __version__ similarity_fn_name model_type activation_fn modality_config module_output_name
    unpad_inputs scores_by_logits
"""


def with_sentence_files(config: Config, folder: Path) -> Config:
    """Nothing is refused yet, since the model may be wanted for another use."""
    if not (listing := folder / ModelFile.MODULES).exists():
        return config
    try:
        modules = [(each["type"].rpartition(".")[2], each["path"]) for each in json.loads(read_text(listing))]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise FormatError(f"{listing} must list modules, each with a type and a path.") from None
    entries: dict[str, Any] = {"normalize": any(kind == "Normalize" for kind, _ in modules)}
    for file in (folder / ModelFile.SENTENCE_TRANSFORMERS_CONFIG, folder / ModelFile.SENTENCE_BERT_CONFIG):
        entries |= read_json(file) if file.exists() else {}
    for kind, path in modules:
        if kind == "Pooling":
            entries |= read_json(file_beside(listing, f"{path}/config.json"))
        elif kind == "Dense":
            dense = read_json(file_beside(listing, f"{path}/config.json"))
            entries["dense_modules"] = [*entries.get("dense_modules", []), dense | {"path": path}]
        elif kind == "LogitScore":
            entries["scores_by_logits"] = True
        elif kind not in ("Transformer", "Normalize"):
            entries[f"the module {kind}"] = path
    return Config(config.source, {**config.entries, _KEY: entries})


@dataclass(frozen=True)
class SentenceSettings:
    modes: list[str]  # Of pooling. Their results lie side by side.
    normalizes: bool
    longest: int | None  # In tokens.
    lowercases: bool
    prompts: dict[str, str]
    default_prompt: str | None
    pools_prompt: bool
    ends_in_tanh: bool  # After the pooling and the Dense modules.

    @staticmethod
    def read(config: Config) -> "SentenceSettings":
        own = config.section(_KEY)
        flagged = [
            mode for mode, flag in zip(MODES, _OLDER_FLAGS, strict=True) if own.get(f"pooling_mode_{flag}", bool)
        ]
        settings = SentenceSettings(
            modes=own.several("pooling_mode", str) or flagged,
            normalizes=own.get("normalize", bool, False),
            longest=own.count("max_seq_length", minimum=4) if "max_seq_length" in own else None,
            lowercases=own.get("do_lower_case", bool, False),
            prompts={name: str(prompt or "") for name, prompt in own.get("prompts", dict, {}).items()},
            default_prompt=own.get("default_prompt_name", str),
            pools_prompt=own.get("include_prompt", bool, True),
            ends_in_tanh=_ends_in_tanh(own),
        )
        if not set(settings.modes) <= set(MODES) or settings.default_prompt not in (None, *settings.prompts):
            raise own.refuse(f"pooling_mode must be among {', '.join(MODES)}, and default_prompt_name among prompts.")
        if "dense_modules" in own and (len(settings.modes) != 1 or settings.modes[0] not in _AVERAGES):
            raise own.refuse(f"Dense modules must follow one pooling among {', '.join(_AVERAGES)}.")
        own.allow(_HARMLESS)
        own.require("transformer_task", "feature-extraction", "sequence-classification", "text-generation")
        own.require("processing_kwargs", {})
        own.finish()
        return settings


def dense_folders(config: Config) -> list[str]:
    return [each["path"] for each in config.section(_KEY).several("dense_modules", dict)]


def dense_width(config: Config, default: int) -> int:
    """Of what the last Dense module gives."""
    last: dict[str, Any] = [{}, *config.section(_KEY).several("dense_modules", dict)][-1]
    return Config(config.source, last).count("out_features", default, maximum=checks.MAX_OUTPUTS)


def _ends_in_tanh(own: Config) -> bool:
    functions = []
    for entries in own.several("dense_modules", dict):
        dense = Config(own.source, entries)
        functions.append(dense.get("activation_function", str, "Tanh").rpartition(".")[2])
        dense.allow("path in_features out_features bias")
        for key in ("module_input_name", "module_output_name"):
            dense.require(key, "sentence_embedding")
        dense.require("use_residual", False)
        dense.finish()
    if set(functions[:-1]) - {"Identity"} or functions[-1:] not in ([], ["Identity"], ["Tanh"]):
        raise own.refuse("of the Dense modules, only the last may have an activation_function, which must be Tanh.")
    return functions[-1:] == ["Tanh"]
