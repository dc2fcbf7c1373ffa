"""All that the decoder needs to know besides the weights."""

from dataclasses import dataclass

from bitmill import checks
from bitmill.formats.settings import Settings
from bitmill.kernels.attention.pages import LARGEST_HEAD
from bitmill.kernels.rowwise.activation import Activation
from bitmill.llm.architectures import ARCHITECTURES, LLAMA_DEFAULTS, Architecture
from bitmill.llm.rope import Rope, read_rope
from bitmill.text import generation

MAX_LAYERS = 1024
MAX_CONTEXT = 1 << 24
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "relu2": "relu2"} | dict.fromkeys(
    ("gelu_pytorch_tanh", "gelu_new"), "gelu"
)
# In turn: what the tensors show; what only training reads; how transformers runs it; other tools' notes.
_HARMLESS = """
    intermediate_size moe_intermediate_size num_experts num_local_experts mlp_only_layers decoder_sparse_step
    attention_bias mlp_bias bias quantization quantization_config
    initializer_range *dropout *_pdrop router_aux_loss_coef router_jitter_noise pretraining_tp gradient_checkpointing
    tf_legacy_loss finetuning_task problem_type id2label label2id num_labels task_specific_params prefix
    architectures auto_map *_name_or_path dtype torch_dtype use_bfloat16 torchscript return_dict output_router_logits
    *attn_implementation* *flash_att* chunk_size_feed_forward is_decoder tie_encoder_decoder tokenizer_class *_token_id
    transformers.js_config unsloth_* is_llama_config max_sequence_length max_seq_len model_max_length seq_length
    pad_vocab_size_multiple experts_per_token initial_context_length
"""
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("is_encoder_decoder", "add_cross_attention", "use_mrope", "use_sliding_window"), (False,)),
    **dict.fromkeys(("rope_interleaved", "rope_traditional"), (False,)),
    "is_causal": (True,),
    "pruned_heads": ({},),
}


@dataclass(frozen=True, eq=False)
class Config:
    architecture: Architecture
    vocabulary: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    windows: tuple[int, ...]  # How far back each layer sees.
    rope: Rope
    epsilon: float
    activation: Activation
    may_tie: bool  # The embedding serves as the head, if the checkpoint has none.
    clip: float
    experts_per_token: int
    normalize_routing: bool
    embedding_scale: float
    attention_scale: float
    residual_scale: float
    logit_scale: float

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def projected(self) -> dict[str, int]:
        """The outputs of attention's first matrices."""
        shared = self.kv_heads * self.head_size
        return {"q": self.heads * self.head_size, "k": shared, "v": shared}


def read_config(given: Settings) -> Config:
    name = given.get("model_type", str)
    if name not in ARCHITECTURES:
        raise given.refuse(f"the architecture {name!r} is unknown. bitmill runs {', '.join(ARCHITECTURES)}.")
    architecture = ARCHITECTURES[name]
    config = given.with_defaults(LLAMA_DEFAULTS | architecture.defaults)
    width, heads = config.count("hidden_size", most=checks.MAX_INPUTS), config.count("num_attention_heads", most=4096)
    kv_heads = config.count("num_key_value_heads", heads)
    head_size = config.count("head_dim", width // heads, most=LARGEST_HEAD)
    if heads % kv_heads or head_size % 2:
        raise config.refuse("num_key_value_heads must divide num_attention_heads, and head_dim must be even.")
    context = config.count("max_position_embeddings", 2048, most=MAX_CONTEXT)

    def multiplier(key: str, otherwise: float = 1) -> float:
        return config.number(key, 1) if architecture.multipliers else otherwise

    found = Config(
        architecture,
        vocabulary=config.count("vocab_size", most=checks.MAX_OUTPUTS),
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=context,
        windows=_windows(config, architecture, context),
        rope=read_rope(config, head_size, context),
        epsilon=config.number("rms_norm_eps"),
        activation=_activation(config, architecture),
        may_tie=config.get("tie_word_embeddings", bool, False),
        clip=config.number("clip_qkv", 0, least=0) if architecture.clips else 0,
        experts_per_token=config.count("num_experts_per_tok", 0, least=0),
        normalize_routing=config.get("norm_topk_prob", bool, False),
        embedding_scale=multiplier("embedding_multiplier"),
        attention_scale=multiplier("attention_multiplier", head_size**-0.5),
        residual_scale=multiplier("residual_multiplier"),
        logit_scale=1 / multiplier("logits_scaling"),
    )
    config.allow(" ".join([_HARMLESS, *generation.KEYS]))
    for key, values in _NEUTRAL.items():
        config.require(key, *values)
    config.finish()
    return found


def _windows(config: Settings, architecture: Architecture, context: int) -> tuple[int, ...]:
    layers, kinds = config.count("num_hidden_layers", most=MAX_LAYERS), config.get("layer_types", list)
    if kinds is not None and (
        len(kinds) != layers or any(k not in ("full_attention", "sliding_attention") for k in kinds)
    ):
        raise config.refuse(f"layer_types must give full_attention or sliding_attention for each of {layers} layers.")
    usual = [architecture.slides(config, layer) for layer in range(layers)]
    sliding = [kind == "sliding_attention" for kind in kinds] if kinds else usual
    if kinds or (isinstance(window := config.entries.get("sliding_window"), int) and window >= context):
        config.allow("sliding_window")
    return tuple(config.count("sliding_window", context) if slides else context for slides in sliding)


def _activation(config: Settings, architecture: Architecture) -> Activation:
    if architecture.clamped_swiglu:
        config.require("hidden_act", "silu")
        return Activation("swiglu", config.number("swiglu_alpha", 1.702), 1, config.number("swiglu_limit", 7))
    name = config.get("hidden_act", str)
    if name not in _ACTIVATIONS:
        raise config.refuse(f"the activation {name!r} is unknown. bitmill has {', '.join(_ACTIVATIONS)}.")
    return Activation(_ACTIVATIONS[name])
