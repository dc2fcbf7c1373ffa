"""Fill in the middle (FIM): the prompt that has a model of code write what lies between a prefix and a suffix."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from bitmill.text.tokenizers.tokenizer import Tokenizer

# The tokens before the prefix, the suffix and the middle.
_MARKERS = [
    *(
        [form.format(part) for part in ("prefix", "suffix", "middle")]
        for form in ("<|fim_{}|>", "<fim_{}>", "<fim-{}>")
    ),
    *([form.format(part) for part in ("prefix", "suffix", "middle")] for form in ("<|code_{}|>", "<|{}|>")),
    [f"<\uff5cfim▁{part}\uff5c>" for part in ("begin", "hole", "end")],
    *([f"{space}<{part}>" for part in ("PRE", "SUF", "MID")] for space in ("▁", "")),
    ["[PREFIX]", "[SUFFIX]", "[MIDDLE]"],
]
_SUFFIX_FIRST = "[PREFIX]"  # Mistral's models go on from the prefix, which comes last.
_BEFORE_FILES = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDS = (*_BEFORE_FILES, "<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "▁<EOT>")


@dataclass(frozen=True)
class InfillPrompt:
    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # The names and texts of others, which the model sees first.

    def ids(self, tokenizer: Tokenizer, context: int) -> list[int]:
        markers = markers_among(tokenizer.added)
        if not markers:
            raise ValueError(
                "This model has no tokens for filling in the middle. Leave suffix out, or use one for code."
            )
        tokenizer.require_room("".join([self.prefix, self.suffix, *map("".join, self.files)]), context)

        def after(marker: str | None, text: str) -> list[int]:
            start = [tokenizer.added[marker]] if marker else []
            return start + tokenizer.encode(text, add_start=False, parse_specials=False)

        separator = next((each for each in _BEFORE_FILES if each in tokenizer.added), None)
        others = [id for name, text in self.files for id in after(separator, f"{name}\n{text}\n")]
        prefix, suffix, middle = map(after, markers, (self.prefix, self.suffix, ""))
        return tokenizer.start + others + (suffix + prefix if markers[0] == _SUFFIX_FIRST else prefix + suffix + middle)


def markers_among(tokens: Container[str]) -> list[str]:
    return next((markers for markers in _MARKERS if all(each in tokens for each in markers)), [])


def end_ids(tokenizer: Tokenizer) -> set[int]:
    """The middle also ends where the model would start another file or another gap."""
    return {tokenizer.added[each] for each in (*_ENDS, *markers_among(tokenizer.added)) if each in tokenizer.added}
