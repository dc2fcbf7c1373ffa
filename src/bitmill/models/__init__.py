"""One file for each family of models, and what they share."""

import pkgutil

from bitmill.formats.settings import Settings
from bitmill.models.transformer import Transformer

# By config.json's model_type.
FAMILIES = {
    "llama": "llama:Llama",
    "mistral": "mistral:Mistral",
    "mixtral": "mistral:Mixtral",
    "smollm3": "smollm3:SmolLm3",
    "qwen2": "qwen2:Qwen2",
    "qwen3": "qwen3:Qwen3",
    "qwen3_moe": "qwen3:Qwen3Moe",
    "olmoe": "olmoe:Olmoe",
    "granite": "granite:Granite",
    "granitemoe": "granite:GraniteMoe",
    "bitnet": "bitnet:BitNet",
    "gpt_oss": "gpt_oss:GptOss",
}


def family_named(model_type: str) -> type[Transformer]:
    family: type[Transformer] = pkgutil.resolve_name(f"{__name__}.{FAMILIES[model_type]}")
    return family


def family_of(config: Settings) -> type[Transformer]:
    if (name := config.get("model_type", str)) not in FAMILIES:
        raise config.refuse(f"the architecture {name!r} is unknown. bitmill runs {', '.join(FAMILIES)}.")
    return family_named(name)


def read_config(config: Settings) -> Transformer:
    """Refuses any setting that the family does not account for."""
    family = family_of(config)
    model = family(config.with_defaults(Transformer.defaults | family.defaults))
    config.finish()
    return model
