"""How llama.cpp cuts text into words, by a GGUF file's tokenizer.ggml.pre."""

from dataclasses import dataclass

from bitmill.text.tokenizers.ranks import KIMI_WORDS


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # Each cuts the pieces that the last one left.
    whole_words: bool = False  # A word that is a token is taken as it is, whatever the merges say.
    adds_bos: bool = False  # Unless the file says.


_ENDINGS = "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
# llama.cpp knows the case of ASCII letters alone. Any other letter or mark may be either.
_UPPER = r"[\p{L}\p{M}&&[^a-z]]"
_LOWER = r"[\p{L}\p{M}&&[^A-Z]]"

_EAST_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek LLM takes letters that have a case, but for some scripts and the mathematical alphabets.
_NOT_CASED = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab6f"
    "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U0001dfff"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_NOT_CASED}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"\s+\z",
    _EAST_ASIAN,
    r"\p{N}+",
)
_DEEPSEEK_3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)


def _words(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _cased_words(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion gigachat mellum a.x-4.0 exaone4 granite-docling": PreTokenizer((_GPT2,)),
    "modern-bert roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizer((_GPT2,)),
    "smollm refact starcoder command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
        _words(_THREE_DIGITS), whole_words=True, adds_bos=True
    ),
    "glm4 glm5": PreTokenizer(_words(_THREE_DIGITS), whole_words=True),
    "smaug-bpe dbrx chatglm-bpe": PreTokenizer(_words(_THREE_DIGITS)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo hunyuan solar-open f2llmv2 domyn-edge": PreTokenizer(_words(_DIGIT)),
    "qwen35": PreTokenizer(_words(_DIGIT, r"\p{L}\p{M}")),
    "tekken pixtral": PreTokenizer(_cased_words(_DIGIT), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2 talkie": PreTokenizer(_cased_words(_THREE_DIGITS, f"{_ENDINGS}?")),
    "tekken-num3": PreTokenizer(_cased_words(_THREE_DIGITS), whole_words=True, adds_bos=True),
    "kimi-k2": PreTokenizer((KIMI_WORDS,)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, _DIGIT)),
    "deepseek-v3 hunyuan-dense": PreTokenizer(_DEEPSEEK_3),
}
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _BY_NAMES.items() for name in names.split()}
