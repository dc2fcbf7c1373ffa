"""Which nodes make up which region.

A region is all that follows from one tensor through operators that bitmill has. Its rows are then alike in number
throughout, and nothing that it needs can come from a node that needs it.
"""

from collections import defaultdict
from collections.abc import Callable

from bitmill.graph.recording import Graph
from bitmill.onnx.graph_view import Node, View
from bitmill.onnx.regions import attention, patterns, recurrent, rowwise, shaping, weighted
from bitmill.onnx.regions.operations import Stateful
from bitmill.onnx.regions.reading import NodeReader
from bitmill.onnx.regions.region import Region, Unsupported
from bitmill.onnx.regions.sizes import OutsideSizes
from bitmill.onnx.regions.terms import Constant, Outside, Term

MAX_OUTPUTS = 60  # Of one region, caches aside.

_STANDARD: dict[str, Callable[[NodeReader], None]] = {
    "MatMul": weighted.matmul,
    "SimplifiedLayerNormalization": rowwise.rms_norm,
    "RMSNormalization": rowwise.rms_norm,
    "LayerNormalization": rowwise.layer_norm,
    "LpNormalization": rowwise.l2_norm,
    "Add": rowwise.add,
    "Div": rowwise.div,
    "Mul": rowwise.mul,
    "Sigmoid": rowwise.activation("sigmoid"),
    "Tanh": rowwise.activation("tanh"),
    "Relu": rowwise.activation("relu"),
    "Gelu": rowwise.gelu,
    "Clip": rowwise.clip,
    "Identity": shaping.identity,
    "Reshape": shaping.reshape,
    "Flatten": shaping.flatten,
    "Transpose": shaping.transpose,
    "Split": shaping.split,
    "Softmax": rowwise.softmax,
}
_MICROSOFTS: dict[str, Callable[[NodeReader], None]] = {
    "MatMulNBits": weighted.matmul_nbits,
    "GatherBlockQuantized": weighted.gather_block_quantized,
    "QMoE": weighted.mixture,
    "MoE": weighted.mixture,
    "SkipSimplifiedLayerNormalization": rowwise.skip_rms_norm,
    "Gelu": rowwise.activation("exact_gelu"),
    "BiasGelu": rowwise.biased("exact_gelu"),
    "FastGelu": rowwise.biased("gelu"),
    "QuickGelu": rowwise.quick_gelu,
    "GroupQueryAttention": attention.group_query_attention,
    "RotaryEmbedding": attention.rotary_embedding,
    "MRotaryEmbedding": attention.rotary_embedding,
    "SkipLayerNormalization": rowwise.skip_layer_norm,
    "GatedAdd": rowwise.gated_add,
    "CausalConvWithState": recurrent.causal_conv,
    "LinearAttention": recurrent.linear_attention,
    "GatedRMSNorm": recurrent.gated_rms_norm,
}
_STATES = {"GroupQueryAttention": (1, 2), "CausalConvWithState": (1,), "LinearAttention": (1,)}  # Their outputs.
_PARTS = {"": patterns.PARTS, "com.microsoft": {"LinearAttentionGate"}}


class Partition:
    def __init__(self, view: View, *, takes_float_tables: bool = False, whole: "Partition | None" = None) -> None:
        """`whole` is the partition of a larger graph, if this one is one of its regions."""
        self.view = view
        self._is_whole = whole is None
        self.sizes: OutsideSizes = whole.sizes if whole else OutsideSizes(view)
        tables = {"Gather": weighted.gather} if takes_float_tables else {}
        self._operators = {"": _STANDARD | tables, "com.microsoft": _MICROSOFTS}
        self._why_term: dict[Node, str] = {}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in view.nodes:
            for name in filter(None, (*node.inputs, *node.captured)):
                self._readers[name].append(node)
        barred: dict[Node, str] = {}
        while True:
            self.reasons = dict(barred)  # Why each other node stays with ONNX Runtime.
            regions = self._grow()
            if not (more := {node: why for region in regions for node, why in self._unfit(region).items()}):
                break
            barred |= more
        self.regions = [region for region in regions if region.has_weights]
        alone = (node for region in regions if not region.has_weights for node in region.nodes)
        self.reasons |= dict.fromkeys(alone, "no quantized matrix is next to it")

    def wanted(self, region: Region) -> list[str]:
        """Lists a region's results that something else reads."""
        own = set(region.nodes)
        names = (name for node in region.nodes for name in node.outputs if name)
        return [name for name in names if name in self.view.outputs or not own.issuperset(self._readers[name])]

    def _grow(self) -> list[Region]:
        graph = Graph("", (), vocabulary=0, hidden_size=0, context=0, epsilon=0, is_causal=True, predicts=False)
        region_of: dict[str, Region] = {}
        sources: dict[str, frozenset[Region]] = defaultdict(frozenset)  # All the regions that a value depends on.
        for node in self.view.nodes:
            fed = [name for name in node.inputs if name and name not in self.view.constants]
            own = frozenset().union(*(sources[name] for name in (*fed, *node.captured)))
            if node not in self.reasons:
                # A part of a pattern may have an input from outside first, such as a mask.
                known = [name for name in fed if name in region_of] if node.operator in patterns.PARTS else []
                first = next(iter([*known, *fed]), "")
                region = region_of.get(first) or Region(first, graph)
                try:
                    self._join(node, region, [name for name in fed if region in sources[name]])
                except Unsupported as why:
                    self.reasons[node] = str(why)
                else:
                    made = (name for name in node.outputs if name in region.values or name in region.terms)
                    region_of |= dict.fromkeys([first, *made], region)
                    own |= {region}
            sources |= dict.fromkeys(filter(None, node.outputs), own)
        return list(dict.fromkeys(region_of.values()))

    def _join(self, node: Node, region: Region, dependent: list[str]) -> None:
        # A BERT's mask is made from the shape of its first norm's result, which must therefore precede the region.
        is_norm = node.operator in ("LayerNormalization", "ReduceMean")
        is_residual = any(reader.operator == "Add" for reader in self._readers[region.origin])
        if is_norm and not region.nodes and self._is_whole and not is_residual:
            raise Unsupported("it comes before the layers")
        try:
            self._translate(self._operators.get(node.domain, {}).get(node.operator, _lacking), node, region, dependent)
        except Unsupported as why:
            # Only a norm may start a region with a part. Others would draw in what comes before the layers.
            measures_origin = node.operator == "Shape" and node.input(0) == region.origin
            if node.operator not in _PARTS.get(node.domain, ()) or measures_origin or not (region.nodes or is_norm):
                raise
            self._why_term[node] = str(why)
            try:
                self._translate(_as_term, node, region, dependent)
            except Unsupported:
                raise why from None

    def _translate(
        self, translate: Callable[[NodeReader], None], node: Node, region: Region, dependent: list[str]
    ) -> None:
        reading = NodeReader(self.view, node, region, dependent, self.sizes)
        made = len(region.makers)
        try:
            translate(reading)
            reading.finish()
        except Unsupported:
            while len(region.makers) > made:
                region.makers.popitem()
            raise
        region.nodes.append(node)
        region.values |= reading.results
        vars(region).update(reading.changes)

    def _unfit(self, region: Region) -> dict[Node, str]:
        """Nodes that must leave, now that it is known which results are read."""
        wanted = self.wanted(region)
        states = {name for each in region.makers.values() if isinstance(each, Stateful) for name in each.present}
        plain = {name for name in wanted if name in region.values and not region.values[name].form}
        lacking = set(wanted) - plain - states
        unfit = [node for node in region.nodes if lacking.intersection(node.outputs)]
        if len(plain) > MAX_OUTPUTS and not unfit:
            return dict.fromkeys(region.nodes, f"over {MAX_OUTPUTS} of its neighbours' results are read elsewhere")
        otherwise = "bitmill does not give a result of it that is read elsewhere"
        reasons = {node: self._why_term[node] if node.output(0) in region.terms else otherwise for node in unfit}
        stateful = (node for node in region.nodes if node.operator in _STATES)
        unread = [node for node in stateful if not set(map(node.output, _STATES[node.operator])).issubset(wanted)]
        return reasons | dict.fromkeys(unread, "nothing reads its cache")


def _lacking(r: NodeReader) -> None:
    raise Unsupported("bitmill does not have this operator")


def _as_term(r: NodeReader) -> None:
    node = r.node
    if not r.region.nodes:
        r.rows(0, r.view.widths.get(node.input(0)))
    last = max(index for index, name in enumerate(node.inputs) if name)
    inputs = [r.operand(index) for index in range(last + 1)]
    if node.operator in ("Add", "Mul"):
        inputs.sort(key=lambda each: (isinstance(each, float | Constant | Outside), isinstance(each, Term)))
    for name in node.attributes:  # The patterns look at those that matter.
        r.attribute(name)
    terms = {name: Term(node.operator, tuple(inputs), node, index) for index, name in enumerate(node.outputs) if name}
    if rows := node.output(0) and patterns.completed(r, terms[node.output(0)]):
        r.give(rows)
    else:
        r.region.terms |= terms
