"""The keys of config.json that no family has to apply."""

from bitmill.base.config import Config
from bitmill.text import generation_config

# In turn: what the tensors show; what only training reads; how transformers runs it; other tools' notes.
_HARMLESS = """
    intermediate_size moe_intermediate_size num_experts num_local_experts mlp_only_layers decoder_sparse_step
    attention_bias mlp_bias bias quantization quantization_config
    initializer_range *dropout *_pdrop router_aux_loss_coef router_jitter_noise pretraining_tp gradient_checkpointing
    tf_legacy_loss finetuning_task problem_type id2label label2id num_labels task_specific_params prefix
    architectures auto_map *_name_or_path dtype torch_dtype use_bfloat16 torchscript return_dict output_router_logits
    *attn_implementation* *flash_att* chunk_size_feed_forward is_decoder tie_encoder_decoder tokenizer_class *_token_id
    transformers.js_config unsloth_* is_llama_config max_sequence_length max_seq_len model_max_length seq_length
    pad_vocab_size_multiple experts_per_token initial_context_length sentence_embedding
    converted_from_gguf
"""
# Other programs, or other code of transformers than the family's, read these. They change nothing at these values.
NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("is_encoder_decoder", "add_cross_attention", "use_mrope", "use_sliding_window"), (False,)),
    **dict.fromkeys(("rope_interleaved", "rope_traditional"), (False,)),
    "position_embedding_type": ("rope",),
    "is_causal": (True,),
    "pruned_heads": ({},),
}


def allow_harmless_keys(config: Config) -> None:
    config.allow(" ".join([_HARMLESS, *generation_config.KEYS]))
    for key, values in NEUTRAL.items():
        config.require(key, *values)
