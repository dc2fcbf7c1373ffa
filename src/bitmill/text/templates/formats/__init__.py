"""Chat templates for models whose files have none, such as those that Ollama renders in its own code.

A file holds the prompts that its family was trained on. So that it can be laid out, its own line breaks and indents do
not count, and `\\n` stands for a line break.
"""

import re
from pathlib import Path

# By Ollama's name for its renderer, or else ours: a file, and the variables that choose among its variants.
_FORMATS: dict[str, tuple[str, dict[str, object]]] = {
    **{name: (name, {}) for name in ("gemma3", "harmony", "tekken", "tekken13", "cogito", "olmo3")},
    **dict.fromkeys(("gemma4", "gemma4-small"), ("gemma4", {})),
    "gemma4-large": ("gemma4", {"closes_thought": True}),
    "qwen3-coder": ("qwen3_coder", {}),
    "qwen3-vl-instruct": ("qwen3_vl", {}),
    "qwen3-vl-thinking": ("qwen3_vl", {"may_think": True}),
    "qwen3.5": ("qwen3_5", {}),
    "ornith": ("qwen3_5", {"keeps_thoughts": True}),
    "qwen3.8": ("qwen3_5", {"keeps_thoughts": True, "has_efforts": True}),
    "nemotron-3-nano": ("nemotron3", {"thought_end": "\n</think>\n"}),
    "nemotron-3.5-nano": ("nemotron3", {"thought_end": "</think>", "has_efforts": True}),
    "deepseek3.1": ("deepseek3_1", {}),
    "glm-4.7": ("glm4_7", {}),
    **dict.fromkeys(("lfm2", "lfm2-thinking"), ("lfm2", {})),
    "olmo3.1": ("olmo3", {"is_named": True}),
    "olmo3-think": ("olmo3_think", {"is_named": True}),
    "olmo3-32b-think": ("olmo3_think", {}),
}
NAMES = _FORMATS.keys()
_TAG = re.compile(r"(\{\{.*?\}\}|\{%.*?%\})")


def built_in(name: str) -> str:
    file, variables = _FORMATS[name]
    settings = "".join(f"{{% set {key} = {value!r} %}}" for key, value in variables.items())
    parts = _TAG.split(_joined(file))
    parts[::2] = (re.sub(r"\\n|\{", r'{{ "\g<0>" }}', text) for text in parts[::2])
    return settings + "".join(parts)


def _joined(file: str) -> str:
    lines = Path(__file__).with_name(f"{file}.jinja").read_text(encoding="utf-8").splitlines()
    return re.sub(r'\{% include "(\w+)" %\}', lambda found: _joined(found[1]), "".join(map(str.strip, lines)))
