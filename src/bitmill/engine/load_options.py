"""All that a caller can ask of a load."""

import os
from dataclasses import dataclass

from bitmill.base.options import Option, options_of
from bitmill.checkpoints import recipe
from bitmill.kernels.attention.pages import KV_BITS
from bitmill.ops.choice import check_kernel


def parse_bits(text: str | None) -> int | str | None:
    return int(text) if text and text.isdecimal() else text


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The keywords of `bitmill.load` and of `create_app`. One with an `Option` is also a flag."""

    bits: int | str | None = Option(
        str, "1 to 8, ternary, mxfp4, nvfp4, or 16 for unquantized.", when_unset="as stored, or 4", parse=parse_bits
    ).field()
    kernel: str = Option(str, "auto, lut, dot or float.").field("auto")
    revision: str | None = None
    kv_bits: int = Option(int, "16, or 8 for a KV cache of half the size.").field(16)
    kv_gb: float | None = Option(
        float, "Each model's KV memory.", 0, excludes_minimum=True, when_unset="a share of a quarter of what is left"
    ).field()
    memory_gb: float | None = Option(
        float,
        "All that each model may hold. Experts that do not fit are read from disk.",
        0,
        excludes_minimum=True,
        when_unset="what the machine has",
    ).field()
    prompt_cache_gb: float = Option(float, "Keep prompts on disk for later runs, up to this size.", 0).field(0)
    adapter: str | os.PathLike[str] | None = Option(str, "A LoRA adapter's folder, GGUF file or name.").field()
    mmproj: str | os.PathLike[str] | None = Option(
        str, "A vision tower's GGUF file.", when_unset="the one beside the model"
    ).field()
    max_image_tokens: int | None = Option(
        int, "Scale each image down to at most so many tokens.", 1, 1 << 20, when_unset="the model's own"
    ).field()
    draft: str | os.PathLike[str] | None = Option(
        str,
        "For speculative decoding: auto, none, mtp, a drafter or a smaller model.",
        parse=lambda text: None if text == "none" else text,
    ).field("auto")

    def __post_init__(self) -> None:
        recipe.check_bits(self.bits)
        check_kernel(self.kernel)
        if not hasattr(self.kv_bits, "__index__") or self.kv_bits not in KV_BITS:
            raise ValueError(f"kv_bits must be 16 or 8, not {self.kv_bits!r}.")
        for name in ("kv_gb", "memory_gb", "prompt_cache_gb", "max_image_tokens"):
            if getattr(self, name) is not None:
                options_of(self)[name].checked_number(name, getattr(self, name))
        if not isinstance(self.adapter, str | os.PathLike | None) or self.adapter == "":
            raise TypeError(f"adapter must be a path or a Hugging Face name, not {self.adapter!r}.")
        if not isinstance(self.mmproj, str | os.PathLike | None) or self.mmproj == "":
            raise TypeError(f"mmproj must be a path, not {self.mmproj!r}.")
        if not isinstance(self.draft, str | os.PathLike | None):
            raise TypeError(f'draft must be "auto", "mtp", None or the name of a smaller model, not {self.draft!r}.')

    @property
    def draft_model(self) -> str | None:
        """The name of the drafter or the smaller model that proposes draft tokens, if there is one."""
        return None if self.draft in (None, "auto", "mtp") else str(self.draft)
