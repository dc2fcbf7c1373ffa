"""The text models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL: Qwen2 and Qwen3, with RoPE on three axes."""

from typing import Any, ClassVar

from bitmill.base.config import Config
from bitmill.graph.operations import Rope
from bitmill.graph.recording import Graph
from bitmill.models.families.qwen2 import Qwen2
from bitmill.models.families.qwen3 import Qwen3
from bitmill.models.rope.scaling import mrope_from_gguf, mrope_to_gguf, read_mrope, rope_settings


class Qwen2Vl(Qwen2):
    defaults = Qwen2.defaults | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_position_embeddings": 32768}
    gguf_architectures = ("qwen2vl",)

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        return mrope_from_gguf(keys, config)

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        return mrope_to_gguf(self.rope)

    def read_rope(self, config: Config) -> Rope:
        return read_mrope(rope_settings(config, self.context), self.heads.size, [16, 24, 24], interleaved=False)


class Qwen3Vl(Qwen3):
    defaults = Qwen3.defaults | {"max_position_embeddings": 128000}
    gguf_architectures: ClassVar[tuple[str, ...]] = ("qwen3vl",)

    @classmethod
    def from_gguf(cls, keys: Config, config: dict[str, Any]) -> dict[str, Any]:
        keys.allow("n_deepstack_layers")
        return mrope_from_gguf(keys, config)

    def to_gguf(self, g: Graph) -> dict[str, Any]:
        return mrope_to_gguf(self.rope)

    def read_rope(self, config: Config) -> Rope:
        return read_mrope(rope_settings(config, self.context), self.heads.size, [24, 20, 20], interleaved=True)


class Qwen3VlMoe(Qwen3Vl):
    gguf_architectures = ("qwen3vlmoe",)
