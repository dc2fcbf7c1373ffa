"""Granite 4: Granite with Mamba-2 in most layers, and a shared expert beside any others."""

from typing import Any

from bitmill.base.config import Config
from bitmill.graph.operations import Rows
from bitmill.graph.recording import Graph
from bitmill.models import mixers
from bitmill.models.edits import Edits
from bitmill.models.families.granite import Granite
from bitmill.models.roles import ATTENTION, EXPERTS, MIXER, MLP, SHARED_EXPERTS
from bitmill.models.transformer import FULL, RECURRENT

_HEADS = ("mamba_n_groups", "mamba_n_heads", "mamba_d_state", "mamba_d_head")
_HARMLESS = "shared_intermediate_size mamba_chunk_size mamba_conv_bias mamba_proj_bias init_method time_step_m*"


class Granite4(Granite):
    defaults = {"mamba_n_groups": 1, "mamba_n_heads": 128, "mamba_d_state": 256, "mamba_d_conv": 4}
    roles = ATTENTION | MLP | EXPERTS | SHARED_EXPERTS | MIXER
    layer_types = {FULL: FULL, "attention": FULL, RECURRENT: RECURRENT, "mamba": RECURRENT}
    safetensors_names = {
        **Granite.safetensors_names,
        **mixers.MIXER,
        r"shared_mlp\.input_linear": "shared.gate_up",
        r"shared_mlp\.output_linear": "shared.down",
    }
    gguf_architectures = ("granitehybrid",)
    gguf_names = Granite.gguf_names | mixers.GGUF_MIXER

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.has_rope = config.entries.get("position_embedding_type") == "rope"
        size = config.count("mamba_expand", 2) * self.hidden_size // config.count("mamba_n_heads")
        config.require("mamba_d_head", "auto")
        sized = config.with_defaults({"mamba_d_head": size})
        sized.entries = {
            key: value for key, value in config.entries.items() if (key, value) != ("mamba_d_head", "auto")
        }
        taps = config.count("mamba_d_conv", maximum=mixers.MAX_TAPS)
        self.mamba = mixers.Mamba(mixers.read_scan_heads(sized, *_HEADS), taps, mixers.read_dt_limits(config))
        if self.activation.name != "silu":
            raise config.refuse("hidden_act must be silu in this architecture.")
        config.allow(_HARMLESS)
        config.require("normalization_function", "rmsnorm")

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        types = [FULL if heads else RECURRENT for heads in keys.several("attention.head_count_kv", int)]
        return (
            super().from_gguf(keys, config)
            | mixers.scan_from_gguf(keys, *_HEADS, "mamba_d_conv")
            | {"layer_types": types}
        )

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        own = {"attention.head_count_kv": self.kv_heads_by_layer(g), "rope.scaling.finetuned": self.has_rope}
        return super().to_gguf(g) | mixers.scan_to_gguf(self.mamba.heads, self.mamba.taps) | own

    def reorder_for_gguf(self, edits: Edits) -> dict[str, Any]:
        """With no routed experts, llama.cpp takes the shared one for a plain MLP."""
        if not any(name.endswith(".router") for name in edits.tensors):
            edits.tensors = {name.replace(".shared.", "."): read for name, read in edits.tensors.items()}
        return {}

    def gguf_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.mamba.gguf_shapes

    def default_type(self, config: Config, layer: int) -> str:
        return RECURRENT

    def edit(self, edits: Edits) -> None:
        super().edit(edits)
        edits.halve("shared.gate_up", "shared.gate", "shared.up")
        edits.recurrent_forms()

    def mixer(self, g: Graph, x: Rows, layer: int) -> Rows:
        return self.mamba(g, x) if self.types[layer] == RECURRENT else super().mixer(g, x, layer)
