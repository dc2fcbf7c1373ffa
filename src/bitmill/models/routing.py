"""Mixtures with a shared expert, and DeepSeek-V3's routing, which several families have taken up."""

from typing import Any

from bitmill.base.config import Config
from bitmill.graph.operations import Routing
from bitmill.models.family import Names

SHARED_EXPERT: Names = {
    r"(?:mlp|mixer)\.shared_experts?\.(gate|up|down)_proj": r"shared.\1",
    r"(?:mlp|mixer)\.gate\.e_score_correction": "selection",
}
GGUF_SHARED_EXPERT: Names = {r"ffn_(gate|up|down)_shexp": r"shared.\1", "exp_probs_b": "selection"}

_GGUF_SCORINGS = {1: "softmax", 2: "sigmoid"}
# The tensors show these, or only training reads them.
_HARMLESS = """
    n_routed_experts n_shared_experts first_k_dense_replace moe_layer_freq mlp_layer_types aux_loss_alpha
    seq_aux ep_size
"""


def read_grouped_routing(config: Config, scoring: str = "sigmoid") -> Routing:
    """The best groups of experts are chosen first, and then the best experts among them."""
    scoring = config.get("scoring_func", str, scoring)
    method = config.get("topk_method", str, "noaux_tc")
    groups = config.count("n_group", 1)
    top_groups = config.count("topk_group", groups, maximum=groups)
    if scoring not in _GGUF_SCORINGS.values() or method not in ("greedy", "group_limited_greedy", "noaux_tc"):
        raise config.refuse(f"the routing by scoring_func={scoring!r} and topk_method={method!r} is unknown.")
    config.allow(_HARMLESS)
    return Routing(
        k=config.count("num_experts_per_tok", 0, minimum=0),
        normalize=config.get("norm_topk_prob", bool, False),
        scoring=scoring,
        groups=1 if method == "greedy" else groups,
        top_groups=1 if method == "greedy" else top_groups,
        scale=config.number("routed_scaling_factor", 1),
    )


def grouped_routing_from_gguf(keys: Config, config: dict[str, Any], scoring: str = "sigmoid") -> dict[str, Any]:
    keys.allow("expert_shared_count leading_dense_block_count")
    function = keys.get("expert_gating_func", int)
    return {
        "scoring_func": _GGUF_SCORINGS.get(function, str(function)) if function else scoring,
        "n_group": keys.get("expert_group_count", int) or 1,
        "topk_group": keys.get("expert_group_used_count", int) or None,
        "norm_topk_prob": config.get("norm_topk_prob", False),
        "routed_scaling_factor": keys.get("expert_weights_scale", (int, float)) or 1,
    }


def mtp_layers(config: Config) -> int:
    return max(config.count(key, 1, minimum=0, maximum=16) for key in ("num_nextn_predict_layers", "num_mtp_layers"))


def grouped_routing_to_gguf(routing: Routing) -> dict[str, Any]:
    return {
        "expert_gating_func": next(number for number, name in _GGUF_SCORINGS.items() if name == routing.scoring),
        "expert_group_count": routing.groups,
        "expert_group_used_count": routing.top_groups,
        "expert_weights_norm": routing.normalize,
        "expert_weights_scale": float(routing.scale),
    }
