"""The operators that only change how rows are seen."""

from itertools import accumulate

from bitmill.graph import operations as ops
from bitmill.onnx.regions.reading import NodeReader
from bitmill.onnx.regions.sizes import BATCH, TOKENS, sizes


def identity(r: NodeReader) -> None:
    r.give(r.rows(0))


def reshape(r: NodeReader) -> None:
    """Takes a Reshape into heads and back, or into a matrix for a router."""
    x = r.value(0)
    r.only(allowzero=(0,))
    shape = sizes(r.operand(1))
    r.require(isinstance(shape, list), "a shape that is found at run time")
    if x.form != "groups":  # A 0 keeps the size of its axis.
        shape = [0 if (axis, size) in ((0, BATCH), (1, TOKENS)) else size for axis, size in enumerate(shape)]
    columns = x.rows.columns
    match x.form, shape:
        case "", [-1, last] if last == columns:
            r.give(x.rows, form="flat")
        case "", [0, -1, int(size)] if size > 0 and columns % size == 0:
            r.share("rank", 3)
            r.give(x.rows, form="groups", group=size)
        case "", [0, 0 | -1, int(count), int(size)] if size > 0 and columns % size == 0:
            r.require(count * size == columns or (shape[1], count) == (0, -1), "this shape")
            r.share("rank", 3)
            r.give(x.rows, form="heads", group=size)
        case "groups" | "heads", [0, -1, last] if last == columns:
            r.give(x.rows)
        case "heads", [0, 0, last] if last in (columns, -1):
            r.give(x.rows)
        case _:
            raise r.refusal("this shape")


def flatten(r: NodeReader) -> None:
    x = r.rows(0)
    r.only(axis=(2, -1))
    r.require("axis" in r.node.attributes, "axis=1")
    if r.attribute("axis") == 2:
        r.share("rank", 3)
    r.give(x, form="flat")


def transpose(r: NodeReader) -> None:
    x = r.value(0)
    r.require(r.attribute("perm") == [0, 2, 1] and x.form in ("", "transposed"), "this order of axes")
    r.share("rank", 3)
    r.give(x.rows, form="" if x.form else "transposed")


def split(r: NodeReader) -> None:
    """Takes a Split of the columns, or of each head's."""
    x = r.value(0)
    axis = r.attribute("axis", 0)
    r.require(axis in {"": (-1, 2), "heads": (-1, 3), "transposed": (1, -2)}.get(x.form, ()), f"axis={axis}")
    if axis > 0:
        r.share("rank", 3)
    whole = x.group or x.rows.columns
    count = r.attribute("num_outputs", len(r.node.outputs))
    widths = r.constant(1).tolist() if r.node.input(1) else r.attribute("split", [whole // count] * count)
    is_cut = isinstance(widths, list) and len(widths) == len(r.node.outputs) and min(widths) > 0
    r.require(is_cut and sum(widths) == whole, "these parts")
    heads = x.rows.columns // whole
    for index, (first, width) in enumerate(zip(accumulate(widths, initial=0), widths, strict=False)):
        if x.group:
            r.give(r.region.add(ops.GroupSlice, [x.rows], heads * width, first, heads), index, form=x.form, group=width)
        else:
            r.give(r.region.add(ops.Slice, [x.rows], width, first), index, form=x.form)
