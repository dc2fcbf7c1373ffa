"""Parts of a tokenizer.json, for the tokenizers that are published in other forms."""

from typing import Any

AS_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def sentence_piece_decoder(has_prefix: bool) -> dict[str, Any]:
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    prefix = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if has_prefix else []
    return {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, *prefix]}


def cut_at(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def between(first: tuple[str, int] | None, last: tuple[str, int] | None) -> dict[str, Any]:
    """A post-processor that puts these tokens around a text."""
    before, after = ([{"SpecialToken": {"id": each[0], "type_id": 0}}] if each else [] for each in (first, last))
    a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    tokens = dict(filter(None, (first, last)))
    return {
        "type": "TemplateProcessing",
        "single": [*before, a, *after],
        "pair": [*before, a, b, *after],
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]} for token, id in tokens.items()},
    }
