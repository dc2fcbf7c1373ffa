"""DistilBERT: BERT under other names, without token types. In GGUF it goes as BERT."""

from bitmill.base.config import Config
from bitmill.models.families.bert import Bert


class DistilBert(Bert):
    aliases = {
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "hidden_act": "activation",
    }
    safetensors_outside = Bert.safetensors_outside | {"pre_classifier": "pooler"}
    safetensors_names = {
        r"attention\.([qkv])_lin": r"\1",
        r"attention\.out_lin": "o",
        "sa_layer_norm": "attention_out_norm",
        r"ffn\.lin1": "up",
        r"ffn\.lin2": "down",
        "output_layer_norm": "mlp_out_norm",
    }
    gguf_architectures = ()
    pooler_activation = "relu"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.allow("hidden_dim sinusoidal_pos_embds")  # The tensors show these.
