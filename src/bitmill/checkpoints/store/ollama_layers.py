"""What Ollama keeps beside a model's file: its template, its sampling settings, and each chat's first messages."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitmill.base.config import Config
from bitmill.base.errors import FormatError
from bitmill.base.files import read_text
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.text.files import TextFiles
from bitmill.text.sampling_params import NEUTRAL
from bitmill.text.templates import formats, go
from bitmill.text.templates.chat_template import OPENING_MESSAGES

_NO_RENDERER = (
    "{{ raise_exception('Ollama writes its prompts in code that bitmill does not have. For chats, use the GGUF file of "
    "this model from Hugging Face. To continue a text, use raw.') }}"
)
_SMALL_GEMMA4_WIDTH = 2560  # Wider ones were trained to see an empty thought when they are not to think.
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
_SAME_NAMES = (*NEUTRAL, "typical_p")
_RENAMED = {"repeat_penalty": "repetition_penalty", "repeat_last_n": "penalty_last_n", "stop": "stop_strings"}
# About Ollama's own use of the machine. The length of an answer is the caller's to say.
_HARMLESS = """
    num_ctx num_keep num_predict num_batch num_gpu main_gpu num_thread use_mmap use_mlock draft_num_predict
    penalize_newline
"""


def with_layers(source: Checkpoint, name: str, layers: dict[str, Path]) -> Checkpoint:
    text = source.text
    entries = {**text.tokenizer_config.entries, "chat_template": _template(source, layers)}
    opening = [{"role": "system", "content": read_text(layers["system"])}] if "system" in layers else []
    opening += _messages(layers["messages"]) if "messages" in layers else []
    parameters = Config.read(layers["params"]) if "params" in layers else Config(name, {})
    sampling = {**_DEFAULTS, **text.generation_config.entries, **_sampling(parameters), "do_sample": True}
    tokenizer_config = Config(name, {**entries, OPENING_MESSAGES: opening})
    text = TextFiles(text.tokenizer, tokenizer_config, Config(name, sampling))
    return replace(source, text=text, projector=layers.get("projector"))


def _template(source: Checkpoint, layers: dict[str, Path]) -> Any:
    """Ollama takes a renderer first, and then its own template, unless the file's can do more."""
    in_file = source.text.tokenizer_config.entries.get("chat_template")
    renderer = Config.read(layers["config"]).get("renderer", str) if "config" in layers else None
    if renderer == "gemma4" and source.config.count("hidden_size") > _SMALL_GEMMA4_WIDTH:
        renderer = "gemma4-large"
    if renderer:
        return formats.built_in(renderer) if renderer in formats.NAMES else in_file or _NO_RENDERER
    own = read_text(layers["template"]) if "template" in layers else ""
    if "".join(own.split()) in ("", "{{.Prompt}}"):
        is_gpt_oss = source.config.entries.get("model_type") == "gpt_oss"
        return in_file or (formats.built_in("harmony") if is_gpt_oss else "")
    abilities = [(".Tools" in own, "tools" in str(in_file)), (".Thinking" in own, "think>" in str(in_file))]
    return in_file if sum(theirs - ours for ours, theirs in abilities) > 0 else go.MARK + own


def _sampling(parameters: Config) -> dict[str, Any]:
    names = dict(zip(_SAME_NAMES, _SAME_NAMES, strict=True)) | _RENAMED
    entries = {own: parameters.get(key, object) for key, own in names.items() if key in parameters}
    parameters.allow(_HARMLESS)
    parameters.require("mirostat", 0)
    parameters.require("seed", -1)
    parameters.finish()
    return entries


def _messages(path: Path) -> list[dict[str, str]]:
    try:
        return [{key: "" + each[key] for key in ("role", "content")} for each in json.loads(read_text(path))]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise FormatError(f"{path} must list messages, each with a role and a content.") from None
