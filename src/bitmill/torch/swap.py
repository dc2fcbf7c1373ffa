"""`quantize_`."""

import fnmatch
from collections.abc import Iterable
from typing import TypeVar

from torch import Tensor, nn

from bitmill.checkpoints.recipe import warn_if_ruinous
from bitmill.kernels.matmul import arena
from bitmill.kernels.matmul.layout import SHORT_DOT, WINOGRAD_DOT
from bitmill.kernels.matmul.packed import Packed, pack
from bitmill.kernels.quantize.low_rank import BLOCK
from bitmill.ops import arrays
from bitmill.ops.choice import choose_kernel
from bitmill.ops.guided import Guide, quantize_guided
from bitmill.ops.quantize import quantize
from bitmill.torch.example_inputs import ExampleInputs, guides_of
from bitmill.torch.matrix import floats_of
from bitmill.torch.replacement import replacement_for
from bitmill.torch.saved_config import note_in_configs

Module = TypeVar("Module", bound=nn.Module)


def quantize_(
    module: Module,
    *,
    bits: int | str = 4,
    block_size: int | None = 32,
    kernel: str = "auto",
    skip: Iterable[str] = (),
    example_inputs: ExampleInputs | None = None,
) -> Module:
    """Rounds each `nn.Linear`, `Conv1D` and block of experts from transformers, in place, and frees its floats.

    `bits`, `block_size` and `kernel` are as in `bitmill.quantize` and `bitmill.Linear`. `skip` has names of modules to
    leave as they are, and may hold `*`. If anything is refused, nothing has changed.

    With `example_inputs`, a tensor, a tuple of arguments or a mapping of keywords, the module is run once. Weights
    are then rounded so that each matrix's outputs come out closest on such inputs.
    """
    if not isinstance(module, nn.Module) or isinstance(skip, str):
        raise TypeError("quantize_ takes a torch.nn.Module, and skip a list of names.")
    choose_kernel(quantize([[1.0]], bits=bits, block_size=block_size), kernel)
    modules = dict(module.named_modules(remove_duplicate=False))
    kept: set[nn.Module] = set()
    for pattern in skip:
        if not (names := fnmatch.filter(modules, pattern)):
            raise ValueError(f"skip has {pattern!r}, and no module has such a name.")
        kept.update(each for name in names for each in modules[name].modules())

    guides: dict[nn.Module, Guide] = {}
    if example_inputs is not None:
        if bits not in range(2, 9) or block_size != BLOCK:
            raise ValueError(f"example_inputs needs 2 to 8 bits, and block_size={BLOCK}.")
        guides = guides_of(module, filter(replacement_for, set(modules.values()) - kept), example_inputs)

    def rounded(part: nn.Module, name: str, weights: Tensor, bias: Tensor | None) -> Packed:
        if part in guides and not name.startswith("down"):  # Experts' inner activations cannot be seen from outside.
            quantized = quantize_guided(floats_of(weights), guides[part], int(bits), symmetric=False)
        else:
            quantized = quantize(floats_of(weights), bits=bits, block_size=block_size)
        own = arrays.bias("bias", None if bias is None else floats_of(bias), quantized.shape[:-1])
        chosen = choose_kernel(quantized, kernel)
        # A saved model names its kernel, and must give the same bits once it is loaded.
        return pack(quantized, own, "dot" if chosen in (SHORT_DOT, WINOGRAD_DOT) else chosen)

    swaps = []
    with arena.together():
        for name, each in ((name, each) for name, each in module.named_modules() if each not in kept):
            try:
                if replacement := replacement_for(each):
                    matrices = replacement.matrices.items()
                    swaps.append((replacement, {part: rounded(each, part, *own) for part, own in matrices}))
            except (ValueError, TypeError) as error:
                raise type(error)(f"The module {name or type(each).__name__} cannot be quantized: {error}") from None
    if not swaps:
        raise ValueError("This module has no float nn.Linear, Conv1D or block of experts to quantize.")
    warn_if_ruinous(bits)
    for replacement, packed in swaps:
        replacement.apply(packed)
    note_in_configs(module)
    return module
