"""The files that say how a model reads and writes text."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitmill.base.config import Config
from bitmill.base.errors import FormatError
from bitmill.base.files import read_text
from bitmill.base.model_files import ModelFile
from bitmill.text import generation_config
from bitmill.text.templates.formats import built_in
from bitmill.text.tokenizers import ranks
from bitmill.text.tokenizers.pieces import sentence_piece_decoder

# tokenizer.json repeats or replaces these, or they are about batches, which bitmill never pads or cuts.
_HARMLESS = """
    add_bos_token add_eos_token add_prefix_space legacy from_slow sp_model_kwargs use_default_system_prompt errors
    do_lower_case trim_offsets clean_up_tokenization_spaces spaces_between_special_tokens model_specific_special_tokens
    model_max_length max_length stride truncation* pad* model_input_names vocab_size *_token *_token_id
    tokenizer_class processor_class auto_map backend name_or_path *_file is_local local_files_only use_fast
    fast_tokenizer trust_remote_code unsloth_* response_schema response_template tool_parser_type
    tokenize_chinese_chars strip_accents do_basic_tokenize never_split pretokenize_regex
    chat_template chat_starts_with_bos opening_messages
    added_tokens_decoder additional_special_tokens extra_special_tokens
"""

CHANGE_TOKENS = ("split_special_tokens", "fix_mistral_regex")  # If true, transformers tokenizes otherwise than we do.


@dataclass(frozen=True)
class TextFiles:
    """The contents of tokenizer.json, tokenizer_config.json and generation_config.json."""

    tokenizer: str
    tokenizer_config: Config
    generation_config: Config


def read_text_files(folder: Path, config: Config) -> TextFiles:
    """Reads the tokenizer's files and the chat templates as transformers reads them."""
    own = Config.read(folder / ModelFile.TOKENIZER_CONFIG, optional=True)
    entries = {**Config.read(folder / ModelFile.SPECIAL_TOKENS, optional=True).entries, **own.entries}
    if (template := folder / ModelFile.CHAT_TEMPLATE).exists():
        entries["chat_template"] = read_text(template)
        if not entries["chat_template"]:
            raise FormatError(f"{template} is empty. Copy or download it again, or remove it.")
    if not entries.get("chat_template") and (template := folder / ModelFile.PROCESSOR_CHAT_TEMPLATE).exists():
        entries["chat_template"] = Config.read(template).get("chat_template", (str, list))
    if (template := folder / ModelFile.TOOL_USE_TEMPLATE).exists() and isinstance(entries.get("chat_template"), str):
        named = {"default": entries["chat_template"], "tool_use": read_text(template)}
        entries["chat_template"] = [{"name": name, "template": source} for name, source in named.items()]
    has_tokenizer = (folder / ModelFile.TOKENIZER).exists()
    tekken = not has_tokenizer and (folder / ranks.TEKKEN).exists() and ranks.from_tekken(folder / ranks.TEKKEN)
    if tekken:  # Its makers' library writes the prompts.
        usual = built_in("tekken13" if '"[ARGS]"' in tekken else "tekken")
        entries = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": usual} | entries
    # transformers saves here any keyword that it was ever given, so one that is unknown only warns.
    tokenizer_config = Config(own.source, entries, lenient=True)
    tokenizer_config.allow(_HARMLESS)
    for key in CHANGE_TOKENS:
        tokenizer_config.require(key, False)
    tokenizer_config.finish()

    if (file := folder / ModelFile.GENERATION_CONFIG).exists():
        answering = Config.read(file, lenient=config.lenient)
    else:  # Older models keep these in config.json.
        inherited = {key: value for key, value in config.entries.items() if key in generation_config.KEYS}
        answering = Config(config.source, inherited, lenient=config.lenient)
    if tekken:
        return TextFiles(tekken, tokenizer_config, answering)
    if not has_tokenizer and (folder / ranks.TIKTOKEN).exists():
        return TextFiles(ranks.from_tiktoken(folder / ranks.TIKTOKEN, own), tokenizer_config, answering)
    return TextFiles(_as_its_class_says(read_text(folder / ModelFile.TOKENIZER), own), tokenizer_config, answering)


def _as_its_class_says(tokenizer: str, settings: Config) -> str:
    """For Llama's SentencePiece, two settings say where a space is put before text, whatever tokenizer.json has."""
    if not settings.get("tokenizer_class", str, "").startswith("LlamaTokenizer") or '"<0x0A>"' not in tokenizer:
        return tokenizer
    try:
        description: dict[str, Any] = dict(json.loads(tokenizer))
    except (ValueError, TypeError, RecursionError):
        return tokenizer  # `Tokenizer` says what is wrong with it.
    has_prefix = settings.get("add_prefix_space", bool, True)
    scheme = "never" if not has_prefix else "always" if settings.get("legacy", bool) else "first"
    description["normalizer"] = None
    description["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    description["decoder"] = sentence_piece_decoder(has_prefix)
    return json.dumps(description)
