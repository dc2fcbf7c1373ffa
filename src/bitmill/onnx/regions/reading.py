"""One node, while it is being translated."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitmill.graph.operations import Rows
from bitmill.onnx.graph_view import FLOAT32, Node, View
from bitmill.onnx.regions.region import Region, RegionValue, Unsupported
from bitmill.onnx.regions.sizes import OutsideSizes
from bitmill.onnx.regions.terms import Flat, Heads, Outside, constant_operand


class NodeReader:
    """Every input and attribute must be read, since any could change the result."""

    def __init__(self, view: View, node: Node, region: Region, dependent: list[str], sizes: OutsideSizes) -> None:
        """`dependent` are those of its inputs that depend on the region."""
        self.view = view
        self.node = node
        self.region = region
        self.results: dict[str, RegionValue] = {}
        self.changes: dict[str, Any] = {}  # To the region, if the node joins it.
        self._dependent = dependent
        self._sizes = sizes
        self._unread_inputs = {index for index, name in enumerate(node.inputs) if name}
        self._unread_attributes = set(node.attributes)

    def value(self, index: int, columns: int | None = None) -> RegionValue:
        """An origin's width is settled by a node that takes only `columns`."""
        name = self._name(index)
        region = self.region
        if name == region.origin and not region.nodes and columns and self.view.types.get(name, FLOAT32) == FLOAT32:
            region.rows = region.rows or region.new_rows(columns)
            region.values[name] = RegionValue(region.rows)
        self.require(name not in region.terms, "what its input is made of")
        if name not in region.values:
            is_other = self.view.types.get(name, FLOAT32) != FLOAT32
            raise Unsupported("it is not in float32" if is_other else "an input of it comes from ONNX Runtime's nodes")
        return region.values[name]

    def rows(self, index: int, columns: int | None = None, *, forms: tuple[str, ...] = ("",)) -> Rows:
        value = self.value(index, columns)
        self.require(value.form in forms and columns in (None, value.rows.columns), "the shape of its input")
        return value.rows

    def operand(self, index: int) -> Any:
        """Returns an input as a `Term` holds it."""
        name = self._name(index)
        if name in self.region.terms:
            return self.region.terms[name]
        if value := self.region.values.get(name):
            forms = {"": value.rows, "flat": Flat(value.rows), "heads": Heads(value.rows, value.group)}
            return forms.get(value.form, value)
        if not self.is_constant(index):
            self.require(name not in self._dependent, "an input that comes from ONNX Runtime's nodes")
            known = self.region.rows and self._sizes.of(name, self.region.origin, self.region.rows)
            return Outside(name) if known is None else known
        return constant_operand(self.view, name)

    def is_constant(self, index: int) -> bool:
        return self.node.input(index) in self.view.constants

    def constant_name(self, index: int) -> str:
        if not self.is_constant(index):
            raise Unsupported("its weights are fed at run time")
        return self._name(index)

    def constant(self, index: int) -> NDArray[Any]:
        return self.view.constants[self.constant_name(index)]()

    def floats(self, index: int, rank: int) -> NDArray[np.float32]:
        array = self.constant(index)
        self.require(
            array.dtype == np.float32 and array.ndim == rank and array.size > 0, "its constant's type or shape"
        )
        return array

    def number(self, index: int) -> float:
        array = self.constant(index)
        self.require(array.dtype == np.float32 and array.shape in ((), (1,)), "a constant of more than one number")
        return float(array.item())

    def from_outside(self, index: int, element_type: int) -> str:
        """An input that is not rows, such as a cache."""
        name = self._name(index)
        is_given = (
            bool(name) and not self.is_constant(index) and self.view.types.get(name, element_type) == element_type
        )
        self.require(is_given and name not in self._dependent, f"its input {index} as it is given")
        return name

    def attribute(self, name: str, default: Any = None) -> Any:
        self._unread_attributes.discard(name)
        return self.node.attributes.get(name, default)

    def only(self, **allowed: tuple[Any, ...]) -> None:
        """Each of these attributes is absent, or has one of its values."""
        for name, values in allowed.items():
            self.require((value := self.attribute(name, values[0])) in values, f"{name}={value}")

    def share(self, name: str, value: Any) -> None:
        """A setting that all the region's nodes must agree on."""
        self.require(getattr(self.region, name) in (None, 0, value), f"{name} that differ from the other layers'")
        self.changes[name] = value

    def give(self, rows: Rows, index: int = 0, *, form: str = "", group: int = 0) -> None:
        if name := self.node.output(index):
            self.results[name] = RegionValue(rows, form, group)

    def require(self, condition: bool, what: str) -> None:
        if not condition:
            raise self.refusal(what)

    def refusal(self, what: str) -> Unsupported:
        return Unsupported(f"bitmill does not take {what}")

    def finish(self) -> None:
        self.require(not self._unread_inputs, f"its input {min(self._unread_inputs, default=0)}")
        self.require(not self._unread_attributes, f"its attribute {min(self._unread_attributes, default='')}")

    def _name(self, index: int) -> str:
        self._unread_inputs.discard(index)
        return self.node.input(index)
