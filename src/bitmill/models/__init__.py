"""One file for each family of models, and what they share."""

import pkgutil

from bitmill.base.config import Config
from bitmill.base.errors import FormatError
from bitmill.models.family import Family
from bitmill.models.transformer import Transformer
from bitmill.models.transformers_keys import allow_unread_keys
from bitmill.text import generation_config

# By config.json's model_type.
FAMILIES = {
    "llama": "llama:Llama",
    "mistral": "mistral:Mistral",
    "mixtral": "mistral:Mixtral",
    "smollm3": "smollm3:SmolLm3",
    "qwen2": "qwen2:Qwen2",
    "qwen3": "qwen3:Qwen3",
    "qwen3_moe": "qwen3:Qwen3Moe",
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), "qwen_vl:Qwen2Vl"),
    "qwen3_vl_text": "qwen_vl:Qwen3Vl",
    "qwen3_vl_moe_text": "qwen_vl:Qwen3VlMoe",
    "olmo2": "olmo2:Olmo2",
    "olmo3": "olmo2:Olmo3",
    "olmoe": "olmoe:Olmoe",
    "granite": "granite:Granite",
    "granitemoe": "granite:GraniteMoe",
    "bitnet": "bitnet:BitNet",
    "gpt_oss": "gpt_oss:GptOss",
    "gemma2": "gemma2:Gemma2",
    "gemma3_text": "gemma3:Gemma3",
    "gemma3n_text": "gemma3n:Gemma3n",
    "gemma4_text": "gemma4:Gemma4",
    "gemma4_unified_text": "gemma4:Gemma4Unified",
    "qwen3_5_text": "qwen3_5:Qwen35",
    "qwen3_5_moe_text": "qwen3_5:Qwen35",
    "qwen3_next": "qwen3_5:Qwen3Next",
    "qwen4_text": "qwen4:Qwen4",
    "qwen4_exp_text": "qwen4:Qwen4",
    "qwen4_moe_text": "qwen4:Qwen4Moe",
    "phi3": "phi3:Phi3",
    "ministral3": "ministral3:Ministral3",
    "lfm2": "lfm:Lfm2",
    "lfm2_moe": "lfm:Lfm2",
    "lfm3": "lfm:Lfm3",
    "granitemoehybrid": "granite4:Granite4",
    "nemotron_h": "nemotron_h:NemotronH",
    "glm4": "glm4:Glm4",
    "glm4_moe": "glm4:Glm4Moe",
    "deepseek_v2": "deepseek:DeepSeek2",
    "deepseek_v3": "deepseek:DeepSeek3",
    "kimi_k2": "deepseek:KimiK2",
    "glm4_moe_lite": "deepseek:GlmFlash",
    "bert": "bert:Bert",
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), "bert:Roberta"),
    "mpnet": "bert:MpNet",
    "distilbert": "distilbert:DistilBert",
    "modernbert": "modernbert:ModernBert",
    "nomic_bert": "nomic_bert:NomicBert",
    "embeddinggemma": "embedding_gemma:EmbeddingGemma",  # Published as gemma3_text, with bidirectional attention.
}
# Those that hold a text model beside towers for images or sound, and its model_type if it states none.
MULTIMODAL = {
    **{name.removesuffix("_text"): name for name in FAMILIES if name.endswith("_text")},
    "mistral3": "mistral",
    **dict.fromkeys(("idefics3", "smolvlm"), "llama"),
    "kimi_k25": "kimi_k2",
    "lfm2_vl": "lfm2",
    "lfm3_vl": "lfm3",
}
# Those whose vision towers bitmill runs.
TOWERS = {
    **dict.fromkeys(("idefics3", "smolvlm"), "siglip:Idefics3"),
    "gemma3": "siglip:Gemma3",
    "gemma4": "gemma4:Gemma4",
    "gemma4_unified": "gemma4:Gemma4Unified",
    "mistral3": "pixtral:Pixtral",
    "qwen2_5_vl": "qwen:Qwen25",
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), "qwen:Qwen3"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), "qwen:Qwen35"),
}
_FROM_AROUND = {*generation_config.KEYS, "transformers_version", "auto_map"}
_TIED_UNLESS_STATED = ("gemma3", "gemma3n", "gemma4", "gemma4_unified", "mistral3", "lfm2_vl", "lfm3_vl")


def family_named(model_type: str) -> type[Family]:
    family: type[Family] = pkgutil.resolve_name(f"{__name__}.families.{FAMILIES[model_type]}")
    return family


def text_config(config: Config) -> Config:
    """A multimodal model's text model. Of the keys around it, only a few can bear on text."""
    if (name := config.get("model_type", str)) not in MULTIMODAL:
        return config
    own = config.get("text_config", dict)
    if own is None and name.startswith("qwen2"):  # Their older files have it at the top.
        own = {key: value for key, value in config.entries.items() if key not in ("model_type", "vision_config")}
    inner = {"model_type": MULTIMODAL[name]} | (own or {})
    inner["model_type"] = MULTIMODAL[name] if inner["model_type"] == name else inner["model_type"]
    around = {key: value for key, value in config.entries.items() if key in _FROM_AROUND and value is not None}
    if config.get("tie_word_embeddings", bool, name in _TIED_UNLESS_STATED):
        around["tie_word_embeddings"] = True
    return Config(config.source, inner | around, lenient=config.lenient)


def read_config(config: Config) -> Family:
    """Refuses any setting that the family does not account for."""
    config = text_config(config)
    if (name := config.get("model_type", str)) not in FAMILIES:
        raise unknown_architecture(name)
    is_bidirectional = name == "gemma3_text" and config.entries.get("use_bidirectional_attention") is True
    family = family_named("embeddinggemma" if is_bidirectional else name)
    renamed = {ours: config.get(theirs, object) for ours, theirs in family.aliases.items() if theirs in config}
    model = family(config.with_defaults(Transformer.defaults | family.defaults | renamed))
    allow_unread_keys(config, name)
    config.finish()
    return model


def unknown_architecture(name: object) -> FormatError:
    return FormatError(f"bitmill does not run the architecture {name!r:.60}. docs/models.md lists those that it does.")
