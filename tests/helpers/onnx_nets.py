"""Small ONNX graphs, built node by node."""

import numpy as np
import onnx
import onnxruntime
import ort_oracle
from onnx import helper, numpy_helper
from ort_oracle import nbits_case, to_model, value_info
from ort_sessions import session
from support import error, gaussian

import bitmill

VERSION = int(onnxruntime.__version__.split(".")[1])
ALSO_MICROSOFTS = ("RotaryEmbedding", "CausalConvWithState", "LinearAttention")


def is_standard(operator):
    return operator == "SimplifiedLayerNormalization" or (onnx.defs.has(operator) and operator not in ALSO_MICROSOFTS)


class Net:
    """Arrays become constants, and a node's name is that of its first output."""

    def __init__(self, **feed):
        self.feed, self.nodes, self.constants, self.rng = feed, [], [], np.random.default_rng(0)

    def __call__(self, operator, *inputs, outputs=None, **attributes):
        outputs = outputs or [f"{operator}{len(self.nodes)}"]
        domain = "" if is_standard(operator) else "com.microsoft"
        names = list(map(self._name, inputs))
        self.nodes.append(helper.make_node(operator, names, outputs, outputs[0], domain=domain, **attributes))
        return outputs[0]

    def _name(self, given):
        if given is None or isinstance(given, str):
            return given or ""
        self.constants.append(numpy_helper.from_array(np.asarray(given), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def project(self, x, inputs, outputs):
        tensors, attributes, _ = nbits_case(self.rng, 1, outputs, inputs, 32, 4)
        return self("MatMulNBits", x, tensors["B"], tensors["scales"] / np.float32(inputs**0.5 / 3), **attributes)

    def floats(self, *shape):
        return gaussian(self.rng, *shape)

    def model(self, *outputs):
        declared = [value_info(name, array) for name, array in self.feed.items()]
        results = [value_info(name, np.float32(0)) for name in outputs]
        return to_model(helper.make_graph(self.nodes, "net", declared, results, self.constants))

    def sessions(self, *outputs, stays=()):
        model = self.model(*outputs)
        ours = session(model)
        placements = bitmill.onnx.placements(ours)
        assert sorted(each.operator for each in placements if each.reason or not each.kernel) == sorted(stays)
        return ours, session(model, ort_oracle.options())

    def check(self, *outputs, stays=()):
        for found, expected in zip(
            *(each.run(None, self.feed) for each in self.sessions(*outputs, stays=stays)), strict=True
        ):
            assert found.shape == expected.shape and error(found, expected) < 1e-5


def attention_net(heads=(6, 2, 32), packed=False, turned=0, sinks=False, **attributes):
    queries, kv_heads, size = heads
    cache = np.zeros((1, kv_heads, 0, size), np.float32)
    net = Net(x=cache[0], keys=cache, values=cache, last=np.zeros(1, np.int32), total=np.zeros((), np.int32))
    widths = [queries * size, kv_heads * size, kv_heads * size]
    qkv = [net.project("x", 32, sum(widths)), None, None] if packed else [net.project("x", 32, n) for n in widths]
    angles = net.floats(700, turned // 2)
    more = [np.cos(angles), np.sin(angles)] if turned else [None, None]
    more += [None, None, net.floats(queries)] if sinks else []
    settings = {"num_heads": queries, "kv_num_heads": kv_heads, "do_rotary": int(turned > 0)} | attributes
    net("GroupQueryAttention", *qkv, "keys", "values", "last", "total", *more, outputs=["y", "k", "v"], **settings)
    return net


def attend(made, x, caches, lengths, total):
    feed = {"x": x, "last": np.array(lengths, np.int32) - 1, "total": np.array(total, np.int32)}
    y, *caches = made.run(None, feed | dict(zip(("keys", "values"), caches, strict=True)))
    return y, caches


def empty(net, sequences):
    return [np.repeat(net.feed["keys"], sequences, axis=0)] * 2
