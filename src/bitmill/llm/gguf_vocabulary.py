"""A GGUF file's tokenizer, as the contents of a tokenizer.json."""

import json
from typing import Any

import numpy as np

from bitmill.llm.checkpoint import TextFiles
from bitmill.llm.settings import Settings

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_LONGEST_PIECE = 256

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# By tokenizer.ggml.pre: the patterns that cut text into words, in turn.
_PRE_TOKENIZERS = {
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "falcon3", "smaug-bpe", "dbrx"), (_words(r"\p{N}{1,3}"),)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_words(r"\p{N}"),)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("gpt-2", "olmo"), (_GPT2,)),
    "tekken": (_cased_words(r"\p{N}"),),
    "gpt-4o": (_cased_words(r"\p{N}{1,3}", f"{_ENDINGS}?"),),
}
# These take a word that is a token as it is, and start text with the first token unless the file says not to.
_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken")


def read_vocabulary(metadata: Settings, default_pre_tokenizer: str | None = None) -> TextFiles:
    tokens, kind = metadata.get("tokenizer.ggml.tokens", list), metadata.get("tokenizer.ggml.model", str)
    if not tokens or kind not in ("gpt2", "llama"):
        raise metadata.refuse(f"it has no tokenizer that bitmill reads (gpt2 or llama), but {kind!r}.")
    types = _per_token(metadata, "token_type", len(tokens), _NORMAL)
    ids = {
        role: metadata.count(key, most=len(tokens) - 1, least=0)
        for role in ("bos", "eos", "eot", "eom", "unknown")
        if (key := f"tokenizer.ggml.{role}_token_id") in metadata.entries
    }
    vocabulary = {token: id for id, token in enumerate(tokens)}
    pre_tokenizer = metadata.get("tokenizer.ggml.pre", str, default_pre_tokenizer)
    if kind == "llama":
        ids = {"bos": min(1, len(tokens) - 1), "eos": min(2, len(tokens) - 1)} | ids
        description = _sentence_pieces(metadata, vocabulary, _per_token(metadata, "scores", len(tokens), 0))
    else:
        description = _byte_pairs(metadata, vocabulary, pre_tokenizer)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    description["added_tokens"] = [
        {"id": id, "content": token, "special": type != _USER_DEFINED} | flags
        for id, (token, type) in enumerate(zip(tokens, types, strict=True))
        if type in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token and vocabulary[token] == id
    ]
    if "bos" in ids and metadata.get(
        "tokenizer.ggml.add_bos_token", bool, kind == "llama" or pre_tokenizer in _WHOLE_WORDS
    ):
        description["post_processor"] = _starting_with(tokens[ids["bos"]], ids["bos"])
    named = {f"{role}_token": tokens[id] for role, id in ids.items()}
    return TextFiles(
        json.dumps({"version": "1.0"} | description),
        Settings(metadata.source, named | {"chat_template": metadata.get("tokenizer.chat_template", str)}),
        Settings(metadata.source, {"eos_token_id": [ids[role] for role in ("eos", "eot", "eom") if role in ids]}),
    )


def _per_token(metadata: Settings, name: str, count: int, default: float) -> list[float]:
    values = metadata.get(f"tokenizer.ggml.{name}", np.ndarray, np.full(count, default))
    if len(values) != count:
        raise metadata.refuse(f"tokenizer.ggml.{name} has {len(values)} entries for {count} tokens.")
    return list(values.tolist())


def _byte_pairs(metadata: Settings, vocabulary: dict[str, int], pre_tokenizer: str | None) -> dict[str, Any]:
    if pre_tokenizer not in _PRE_TOKENIZERS:
        raise metadata.refuse(
            f"the pre-tokenizer {pre_tokenizer!r} is unknown. bitmill has {', '.join(_PRE_TOKENIZERS)}."
        )
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    cuts = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in _PRE_TOKENIZERS[pre_tokenizer]
    ]
    pairs = (merge.split(" ") for merge in metadata.get("tokenizer.ggml.merges", list, []))
    merges = [pair for pair in pairs if len(pair) == 2 and all(piece in vocabulary for piece in (*pair, "".join(pair)))]
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, as_bytes]},
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": pre_tokenizer in _WHOLE_WORDS},
    }


def _sentence_pieces(metadata: Settings, vocabulary: dict[str, int], scores: list[float]) -> dict[str, Any]:
    """SentencePiece joins the two neighbours whose union scores highest, which is a list of merges in that order."""
    merges = [
        [token[:cut], token[cut:]]
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, min(len(token), _LONGEST_PIECE))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders: list[Any] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if metadata.get("tokenizer.ggml.add_space_prefix", bool, True):
        normalizers.insert(0, {"type": "Prepend", "prepend": "▁"})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True},
    }


def _starting_with(token: str, id: int) -> dict[str, Any]:
    start, text = (
        {"SpecialToken": {"id": token, "type_id": 0}},
        [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"],
    )
    return {
        "type": "TemplateProcessing",
        "single": [start, text[0]],
        "pair": [start, *text],
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}},
    }
