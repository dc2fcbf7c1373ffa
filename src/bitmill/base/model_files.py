"""The files beside a model's weights that bitmill reads. The download, the cache's key and the loader all go by it."""

from enum import StrEnum
from pathlib import Path

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Only images need these. transformers now saves the second within the first.
PROCESSOR_CONFIG = "processor_config.json"
IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"
IMAGE_PROCESSOR_FILES = (PROCESSOR_CONFIG, IMAGE_PROCESSOR_CONFIG)


class ModelFile(StrEnum):
    CONFIG = "config.json"
    TOKENIZER = "tokenizer.json"
    TOKENIZER_CONFIG = "tokenizer_config.json"
    GENERATION_CONFIG = "generation_config.json"
    CHAT_TEMPLATE = "chat_template.jinja"
    PROCESSOR_CHAT_TEMPLATE = "chat_template.json"
    TOOL_USE_TEMPLATE = "additional_chat_templates/tool_use.jinja"
    SPECIAL_TOKENS = "special_tokens_map.json"
    GPTQ_CONFIG = "quantize_config.json"
    MODELOPT_CONFIG = "hf_quant_config.json"
    ADAPTER_CONFIG = "adapter_config.json"
    GENAI_CONFIG = "genai_config.json"
    MANIFEST = "bitmill.json"
    # sentence-transformers. Its list of modules may put the pooling in another folder.
    MODULES = "modules.json"
    POOLING_CONFIG = "1_Pooling/config.json"
    SENTENCE_BERT_CONFIG = "sentence_bert_config.json"
    SENTENCE_TRANSFORMERS_CONFIG = "config_sentence_transformers.json"


def present_in(folder: Path) -> list[Path]:
    return [folder / name for name in ModelFile if (folder / name).is_file()]
