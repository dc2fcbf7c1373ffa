"""Tokenizers that are published only as ranked byte strings, as tiktoken takes them: Mistral's Tekken and Kimi's."""

import base64
import json
from pathlib import Path
from typing import Any

from bitmill.base.config import Config
from bitmill.base.errors import FormatError
from bitmill.base.files import read_json, read_text
from bitmill.text.tokenizers.pieces import AS_BYTES, between, cut_at

TEKKEN = "tekken.json"
TIKTOKEN = "tiktoken.model"

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_WORDS = "|".join(
    (
        r"\p{Han}+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    )
)
_KIMI_RESERVED = 256
# Older files leave these out.
_TEKKEN_SPECIALS = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG]
    <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]
"""
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SPELLING = {byte: 256 + index for index, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)}
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError)


def from_tekken(path: Path) -> str:
    """Returns the tokenizer.json that would say the same. The special tokens come first."""
    described = read_json(path)
    settings = Config(str(path), described).section("config")
    count = settings.count("default_num_special_tokens", minimum=3, maximum=1 << 16)
    size = settings.count("default_vocab_size", minimum=count)
    try:
        named = [each["token_str"] for each in described.get("special_tokens") or ()] or _TEKKEN_SPECIALS.split()
        specials = [*named, *(f"<SPECIAL_{id}>" for id in range(len(named), count))]
        ranked = [each["token_bytes"] for each in described["vocab"][: size - count]]
        description = _byte_pairs(ranked, count, dict(enumerate(specials)), settings.entries["pattern"])
    except _DAMAGE as error:
        raise FormatError(f"{path} is damaged ({error!r:.80}). Download it again.") from None
    return json.dumps(description | {"post_processor": between((specials[1], 1), None)})


def from_tiktoken(path: Path, settings: Config) -> str:
    """Kimi's. Its special tokens come last, and tokenizer_config.json names them."""
    if settings.entries.get("tokenizer_class") != "TikTokenTokenizer":
        raise FormatError(f"{path} does not say how to cut text into words. Use a copy that has a tokenizer.json.")
    try:
        ranked = [line.split()[0] for line in read_text(path).splitlines() if line]
        named = {int(id): each["content"] for id, each in settings.entries["added_tokens_decoder"].items()}
        ids = range(len(ranked), len(ranked) + _KIMI_RESERVED)
        specials = {id: named.get(id, f"<|reserved_token_{id}|>") for id in ids}
        return json.dumps(_byte_pairs(ranked, 0, specials, KIMI_WORDS))
    except _DAMAGE as error:
        raise FormatError(f"{path} is damaged ({error!r:.80}). Download it again.") from None


def _byte_pairs(ranked: list[str], first_id: int, specials: dict[int, str], pattern: str) -> dict[str, Any]:
    """The two neighbours whose union ranks first are joined, which is a list of merges in that order."""
    tokens = (base64.b64decode(each).decode("latin-1").translate(_SPELLING) for each in ranked)
    ids = {token: id for id, token in enumerate(tokens, first_id)}
    cuts = ([token[:cut], token[cut:]] for token in ids for cut in range(1, len(token)))
    merges = [pair for pair in cuts if pair[0] in ids and pair[1] in ids]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    vocabulary = ids | {token: id for id, token in specials.items()}
    return {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": token} | flags for id, token in specials.items()],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [cut_at(pattern), AS_BYTES]},
        "decoder": AS_BYTES,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": True},
    }
