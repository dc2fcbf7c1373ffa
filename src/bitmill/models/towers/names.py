"""bitmill's names for a tower's tensors. One table serves safetensors, llama.cpp's files and Ollama's."""

import re

from bitmill.models.family import Names

_PARTS = "vision_tower|vision_model|vision_embedder|visual|embed_vision|multi_modal_projector|connector"
IN_SAFETENSORS = re.compile(rf"(?:(?:model|language_model)\.)*(?:{_PARTS})\..*")
IN_GGUF = re.compile(r"(?:v|mm(?!\.a\.)|model\.vision_tower)\..*")  # "mm.a" is for sound.
# SigLIP's pooling head, and what repeats other tensors or settings.
UNUSED = re.compile(r".*(?:vision_model\.head\..*|inv_freq|position_ids)|v\.(?:token_embd\..*|clamp_data)")

_WRAPPERS = rf"(?:(?:model|v|{_PARTS}|embeddings|patch_embedder|multimodal_embedder|encoder|transformer)\.)*"
NAME = re.compile(
    rf"{_WRAPPERS}(?:(?:layers|blocks|blk)\.(?P<layer>\d+)\.)?(?P<module>.+?)(?:\.linear)?"
    r"(?:[._]weight|(?P<bias>\.bias)|(?P<bound>\.(?:in|out)put_(?:min|max)))?"
)
_ATTENTION = r"(?:self_attn\.|attention\.|attn[._])"
_MLP = r"(?:mlp\.|feed_forward\.|ffn_)"

IN_LAYER: Names = {
    r"layer_norm1|norm1|ln1|input_layernorm|attention_norm|attn_norm": "attention_norm",
    rf"{_ATTENTION}([qkv]|qkv|[qk]_norm)(?:_proj)?": r"\1",
    rf"{_ATTENTION}(?:o_proj|out_proj|proj|out|output)": "o",
    r"post_attention_layernorm|attn_post_norm": "attention_out_norm",
    r"layer_norm2|norm2|ln2|pre_feedforward_layernorm|ffn_norm": "mlp_norm",
    rf"{_MLP}(gate|up|down)(?:_proj)?": r"\1",
    rf"{_MLP}(?:linear_)?fc1": "up",
    rf"{_MLP}(?:linear_)?fc2": "down",
    r"post_feedforward_layernorm|ffn_post_norm": "mlp_out_norm",
    r"layer_scalar|out_scale": "scale",
}
OUTSIDE: Names = {
    r"patch_embedding|patch_embed(?:\.proj)?|patch_embd(?:_0)?|patch_conv|patch_dense|input_proj": "patches",
    r"patch_embd(?:_1|\.weight\.1)": "patches_of_second_frame",
    r"position_embedding(?:_table)?|position_embd|pos_embed(?:ding)?": "positions",
    r"ln_pre|pre_ln|encoder_norm": "patch_norm",
    r"patch_(?:ln|norm\.)(\d)": r"patch_norm.\1",
    r"pos_norm": "patch_norm.3",
    r"post_layernorm|post_ln|merger\.(?:norm|ln_q)|(?:mm\.)?(?:input_)?norm": "norm",
    r"std_scale": "standardize",
    r"std_bias": "standardize_bias",
    r"(?:mm\.)?(?:mm_)?soft_emb_norm": "projector_norm",
    r"(?:mm\.)?(?:mm_)?input_projection|modality_projection\.proj|mm\.model\.fc|embedding_projection": "projector",
    r"(?:mm\.)?patch_merger(?:\.merging_layer)?": "merge",
    r"merger\.(?:linear_fc1|mlp\.0)|mm\.[01]|(?:mm\.)?linear_1": "merger.up",
    r"merger\.(?:linear_fc2|mlp\.2)|mm\.2|(?:mm\.)?linear_2": "merger.down",
    r"deepstack_merger(?:_list)?\.(\d+)\.norm": r"deepstack.\1.norm",
    r"deepstack_merger(?:_list)?\.(\d+)\.linear_fc1": r"deepstack.\1.up",
    r"deepstack_merger(?:_list)?\.(\d+)\.linear_fc2": r"deepstack.\1.down",
    r"deepstack\.(\d+)\.norm": r"deepstack_after.\1.norm",
    r"deepstack\.(\d+)\.fc1": r"deepstack_after.\1.up",
    r"deepstack\.(\d+)\.fc2": r"deepstack_after.\1.down",
}
