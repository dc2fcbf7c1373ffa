"""What the names of a model's GGUF files say of their types, and which of them to take."""

import re
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath

from bitmill.base.memory import room_for_weights

_TYPE = re.compile(
    r"(.*?)[-_.]?((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|MXFP4(?:_MOE)?|NVFP4|BF16|FP?16|FP?32))"
    r"(?:[-.]imat(?:rix)?)?(?:-\d{5}-of-\d{5})?\.gguf",
    re.IGNORECASE,
)
# About 4 bits lose little, and decode fastest of all that do. Wider types come before narrower ones.
_PREFERRED = (
    *("Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "Q4_K", "Q4_K_S", "IQ4_XS", "IQ4_NL", "Q4_0", "MXFP4", "MXFP4_MOE", "Q4_1"),
    *("Q5_K_M", "Q5_K_S", "Q5_0", "Q6_K", "Q8_0"),
)
_PREFERRED_PROJECTORS = ("F16", "BF16", "Q8_0")


def gguf_type(file: str) -> str | None:
    """Returns the quantization type that a file's name states."""
    match = _TYPE.fullmatch(PurePosixPath(file).name)
    return match[2].upper() if match else None


def model_of(file: str) -> str:
    """Returns a file's name without its type and its part's number, in lower case."""
    match = _TYPE.fullmatch(file)
    return (match[1] if match else PurePosixPath(file).stem).lower()


def most_sensible(sizes: Mapping[str, int]) -> str | None:
    """Picks among a model's GGUF files: a common type that fits in memory, else the largest that does, else the
    smallest.
    """
    matches = [_TYPE.fullmatch(PurePosixPath(file).name) for file in sizes]
    if not all(matches) or len({match[1].lower() for match in matches if match}) != 1:
        return None  # They may be different models.
    fitting = sorted((file for file in sizes if sizes[file] <= room_for_weights()), key=lambda file: -sizes[file])
    default = (file for type in _PREFERRED for file in fitting if gguf_type(file) == type)
    return next(default, fitting[0] if fitting else min(sizes, key=sizes.__getitem__))


def projector_for(model: str, files: Collection[str], models: Collection[str]) -> str | None:
    """Picks the `mmproj` file that goes with a model, among the files and the models in its folder.

    Its name must be the model's, unless it names no model and the folder has only one.
    """

    def stem(file: str) -> str:
        return re.sub(r"[^a-z0-9]|mmproj|model", "", model_of(PurePosixPath(file).name))

    projectors = [file for file in sorted(files) if "mmproj" in file.lower() and file.lower().endswith(".gguf")]
    is_alone = len(set(map(stem, models))) == 1
    fitting = [file for file in projectors if stem(file) == stem(model)]
    fitting = fitting or [file for file in projectors if is_alone and (not stem(file) or stem(file) in stem(model))]
    preferred = (file for type in _PREFERRED_PROJECTORS for file in fitting if gguf_type(file) == type)
    return next(preferred, fitting[0] if fitting else None)
