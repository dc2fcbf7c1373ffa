"""BitNet b1.58: ternary weights, squared ReLU, and a norm before each block's last projection."""

from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.models.roles import ATTENTION, MLP
from bitmill.models.transformer import Transformer


class BitNet(Transformer):
    defaults = {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "hidden_act": "relu2"}
    roles = ATTENTION | MLP
    safetensors_names = Transformer.safetensors_names | {
        r"self_attn\.attn_sub_norm": "attention_sub_norm",
        r"mlp\.ffn_sub_norm": "mlp_sub_norm",
    }
    gguf_architectures = ("bitnet-b1.58", "bitnet-25")
    gguf_names = Transformer.gguf_names | {"attn_sub_norm": "attention_sub_norm", "ffn_sub_norm": "mlp_sub_norm"}
    gguf_pre_tokenizer = "llama3"  # bitnet.cpp's own file names none.
    writes_gguf = False

    def block(self, g: Graph, h: Rows, layer: int) -> Rows:
        x = g.rms_norm(h, "attention_norm")
        q, k, v = (g.linear(x, name) for name in "qkv")
        q, k = g.rope(q, self.rope), g.rope(k, self.rope)
        mixed = g.attention(q, k, v, self.heads, window=self.windows[layer])
        h += g.linear(g.rms_norm(mixed, "attention_sub_norm"), "o")
        x = g.rms_norm(h, "mlp_norm")
        gated = g.glu(g.linear(x, "gate"), g.linear(x, "up"), self.activation)
        return h + g.linear(g.rms_norm(gated, "mlp_sub_norm"), "down")
