"""A GGUF file's tokenizer, template and sampling settings, as the files that transformers would have."""

import base64
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitmill.base.config import Config
from bitmill.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS
from bitmill.checkpoints.gguf.sampling import generation_config_of
from bitmill.text.files import TextFiles
from bitmill.text.tokenizers.pieces import AS_BYTES, between, cut_at, sentence_piece_decoder

NORMAL = 1
UNKNOWN = 2
CONTROL = 3
USER_DEFINED = 4
UNUSED = 5
BYTE = 6
_LONGEST_PIECE = 256
_SCHEMES = ("never", "first", "always")  # With scored pieces, llama.cpp goes by add_space_prefix all the same.
_ROLES = {"bos": "bos", "eos": "eos", "eot": "eot", "eom": "eom", "unknown": "unk", "seperator": "sep"}
# Tokens for other tasks than ours, and a tidying of spaces that llama.cpp leaves out of answers.
_HARMLESS = """
    padding_token_id cls_token_id mask_token_id fim_*_token_id prefix_token_id suffix_token_id middle_token_id
    token_type_count add_sep_token add_padding_token add_unknown_token add_mask_token clean_spaces
"""
# llama.cpp ends an answer at any of these too, since a file names only one or two.
_ENDS = """
    <|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <end_of_turn> <|endoftext|> <|end_of_text|>
    </s> <EOT> ▁<EOT> [EOT] [EOS] <end_of_utterance> <eos> <turn|> <|tool_response> <\uff5cend▁of▁sentence\uff5c>
    <|fim_pad|> <fim-pad> <fim_pad> <|fim_repo|> <|repo_name|> <reponame> <|file_sep|>
"""
_ESCAPED_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}

# bitnet.cpp's own file has a template that ends the text before the answer. This is the trained format.
_BITNET_MARK = "BITNETAssistant"
_BITNET_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}Assistant: {% endif %}"
)


@dataclass(frozen=True)
class _Vocabulary:
    settings: Config  # The keys under tokenizer.ggml.
    ids: dict[str, int]
    controls: set[str]
    pre_tokenizer: str


def read_vocabulary(metadata: Config, default_pre_tokenizer: str = "default") -> TextFiles:
    settings = metadata.within("tokenizer.ggml.")
    tokens = settings.get("tokens", list)
    kind = settings.get("model", str)
    if not tokens or kind not in _KINDS:
        raise settings.refuse(f"it has no tokenizer that bitmill reads ({', '.join(_KINDS)}), but {kind!r}.")
    describe, default_ids = _KINDS[kind]
    roles = {role: min(id, len(tokens) - 1) for role, id in default_ids.items()}
    for key, role in _ROLES.items():
        if (id := settings.get(f"{key}_token_id", int, -1)) in range(len(tokens)):  # llama.cpp skips any other.
            roles[role] = id
    named = {f"{role}_token": tokens[id] for role, id in roles.items()}
    template = metadata.get("tokenizer.chat_template", str, "")
    template = _BITNET_TEMPLATE if _BITNET_MARK in template else template

    types = _token_types(settings, tokens, {*named.values(), *re.findall(r"<\|\w+\|>", template)})
    ids = {token: id for id, token in enumerate(tokens[: len(types)])}
    added = {token: types[id] for token, id in ids.items() if token and types[id] in (UNKNOWN, CONTROL, USER_DEFINED)}
    pre_tokenizer = settings.get("pre", str) or default_pre_tokenizer
    description = describe(_Vocabulary(settings, ids, set(added), pre_tokenizer))
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    # Phi-3's tokens swallow the spaces after them, and its files show that only by the model's name.
    strips = re.search("phi-?3", metadata.get("general.name", str, "").lower()) is not None
    description["added_tokens"] = [
        {"id": ids[token], "content": token, "special": type != USER_DEFINED}
        | flags
        | {"rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>")}
        for token, type in added.items()
    ]

    usually_starts = PRE_TOKENIZERS[pre_tokenizer].adds_bos if kind == "gpt2" else kind != "t5"
    starts = settings.get("add_bos_token", bool, usually_starts) or kind == "gemma4"
    last = "eos" if settings.get("add_eos_token", bool, kind == "t5") else "sep" if kind == "bert" else None
    around = [roles.get("bos") if starts else None, roles.get(last or "")]
    description["post_processor"] = between(*(None if id is None else (tokens[id], id) for id in around))

    settings.allow(_HARMLESS)
    settings.require("metaspace.prepend_scheme", *(("never",) if kind in ("gpt2", "gemma4") else _SCHEMES))
    settings.require("remove_extra_whitespaces", False)
    metadata.allow("tokenizer.chat_template.* tokenizer.chat_templates tokenizer.huggingface.json")
    eos_ids = [roles[role] for role in ("eos", "eot", "eom") if role in roles] + settings.several("eos_token_ids", int)
    ends = added.keys() & _ENDS.split()
    ends -= {"<|end|>"} if "<|return|>" in ends else set()  # In gpt-oss it ends only one of an answer's messages.
    eos_ids += sorted(ids[token] for token in ends)
    for_tools = metadata.get("tokenizer.chat_template.tool_use", str)
    named_templates = [{"name": "default", "template": template}, {"name": "tool_use", "template": for_tools}]
    templates = named_templates if template and for_tools else template
    generation = {"eos_token_id": eos_ids, "suppress_tokens": settings.several("suppress_tokens", int)}
    return TextFiles(
        json.dumps({"version": "1.0"} | description),
        Config(metadata.source, named | {"chat_template": templates, "chat_starts_with_bos": starts}),
        Config(metadata.source, generation | generation_config_of(metadata)),
    )


def _token_types(settings: Config, tokens: list[str], markers: set[str]) -> list[float]:
    """Lists the tokens' types, without the padding at the end, which has no text.

    Older files do not say that all `markers` are controls.
    """
    types = _per_token(settings, "token_type", len(tokens), NORMAL)
    for id, token in enumerate(tokens):
        if token in markers and types[id] in (NORMAL, UNUSED) and re.fullmatch(r"<.+>|\[.+\]", token):
            types[id] = CONTROL
    while len(types) > 1 and types[-1] == UNUSED:
        types.pop()
    return types


def _per_token(settings: Config, name: str, count: int, default: float) -> list[float]:
    values = settings.get(name, np.ndarray, np.full(count, default))
    if len(values) < count:
        raise settings.refuse(f"tokenizer.ggml.{name} has {len(values)} entries for {count} tokens.")
    return list(values[:count].tolist())


def _byte_pairs(vocabulary: _Vocabulary) -> dict[str, Any]:
    settings = vocabulary.settings
    name = vocabulary.pre_tokenizer
    if name not in PRE_TOKENIZERS:
        raise settings.refuse(f"the pre-tokenizer {name!r} is unknown. bitmill has {', '.join(PRE_TOKENIZERS)}.")
    settings.allow("scores add_space_prefix")  # llama.cpp reads these only for SentencePiece.
    cuts = list(map(cut_at, PRE_TOKENIZERS[name].patterns))
    return {
        "normalizer": {"type": "NFC"} if settings.get("normalizer.nfc", bool) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, AS_BYTES]},
        "decoder": AS_BYTES,
        "model": _listed_merges(vocabulary) | {"ignore_merges": PRE_TOKENIZERS[name].whole_words},
    }


def _gemma(vocabulary: _Vocabulary) -> dict[str, Any]:
    """Listed merges, on SentencePiece's spelling, a line at a time."""
    vocabulary.settings.allow("scores")
    vocabulary.settings.require("add_space_prefix", False)
    return {
        "normalizer": _ESCAPED_SPACES,
        "pre_tokenizer": cut_at(r"\n+"),
        "decoder": sentence_piece_decoder(has_prefix=False),
        "model": _listed_merges(vocabulary) | {"byte_fallback": True},
    }


def _listed_merges(vocabulary: _Vocabulary) -> dict[str, Any]:
    ids = vocabulary.ids
    pairs = (merge.split(" ") for merge in vocabulary.settings.get("merges", list, []))
    merges = [pair for pair in pairs if len(pair) == 2 and pair[0] in ids and pair[1] in ids and "".join(pair) in ids]
    return {"type": "BPE", "vocab": ids, "merges": merges}


def _sentence_pieces(vocabulary: _Vocabulary) -> dict[str, Any]:
    """SentencePiece joins the two neighbours whose union scores highest, which is a list of merges in that order."""
    settings = vocabulary.settings
    ids = vocabulary.ids
    scores = _per_token(settings, "scores", max(ids.values()) + 1, 0)
    merges = [
        [token[:cut], token[cut:]]
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        if token not in vocabulary.controls
        for cut in reversed(range(1, min(len(token), _LONGEST_PIECE)))
        if token[:cut] in ids and token[cut:] in ids
    ]
    settings.allow("merges")
    has_prefix = settings.get("add_space_prefix", bool, True)
    prefix = [{"type": "Prepend", "prepend": "▁"}] if has_prefix else []
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*prefix, _ESCAPED_SPACES]},
        "decoder": sentence_piece_decoder(has_prefix),
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True},
    }


def _word_pieces(vocabulary: _Vocabulary) -> dict[str, Any]:
    """GGUF marks the pieces that start a word, where BERT marks those that go on."""
    settings = vocabulary.settings
    settings.allow("scores")

    def text_of(token: str) -> str:
        return token if token in vocabulary.controls else token[1:] if token.startswith("▁") else f"##{token}"

    lowercase = settings.get("normalizer.lowercase", bool, True)
    casing = {"lowercase": lowercase, "strip_accents": settings.get("normalizer.strip_accents", bool, lowercase)}
    pieces = {text_of(token): id for token, id in vocabulary.ids.items()}
    model = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 1 << 16}
    return {
        "normalizer": {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True} | casing,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
        "model": {"type": "WordPiece", "vocab": pieces} | model,
    }


def _unigrams(vocabulary: _Vocabulary) -> dict[str, Any]:
    """SentencePiece's likeliest way to cut a text, after its own table of replacements."""
    settings = vocabulary.settings
    tokens = settings.get("tokens", list)
    steps: list[dict[str, Any]] = []
    if len(table := settings.get("precompiled_charsmap", np.ndarray, [])):
        steps.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table.tobytes()).decode()})
    if settings.get("remove_extra_whitespaces", bool):
        replacements = ((r"\A +| +\z", ""), (" {2,}", " "))
        steps += [{"type": "Replace", "pattern": {"Regex": old}, "content": new} for old, new in replacements]
    scheme = "always" if settings.get("add_space_prefix", bool) else "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}
    scored = list(zip(tokens, _per_token(settings, "scores", len(tokens), 0), strict=True))
    unknown = settings.count("unknown_token_id", 2, minimum=0, maximum=len(tokens) - 1)
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "model": {"type": "Unigram", "vocab": scored, "unk_id": unknown, "byte_fallback": False},
    }


# By tokenizer.ggml.model, with the ids that a file may leave out.
_KINDS: dict[str, tuple[Callable[[_Vocabulary], dict[str, Any]], dict[str, int]]] = {
    "gpt2": (_byte_pairs, {}),
    "gemma4": (_gemma, {}),
    "llama": (_sentence_pieces, {"bos": 1, "eos": 2}),
    "bert": (_word_pieces, {"bos": 101, "sep": 102}),
    "t5": (_unigrams, {"eos": 1, "unk": 2}),
}
