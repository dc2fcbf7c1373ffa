"""Runs llama.cpp's converter on checkpoints: python convert.py LLAMA_CPP MTP FOLDER ...

MTP says what to write of a multi-token head: none, inside, or only.

It gets a process of its own, because it needs the `gguf` package that comes with it. Each folder gains a model.gguf,
and an mmproj.gguf if it sees, or else a refusal.txt.
The converter knows only published tokenizers, so the tiny one is written for it.
"""

import json
import logging
import sys
import traceback
from pathlib import Path

sys.path[:0] = [sys.argv[1], str(Path(sys.argv[1], "gguf-py")), str(Path(__file__).parents[1] / "helpers")]

import conversion
import gguf
from tiny_model import byte_tokens

# transformers has renamed these, and the converter knows them as published checkpoints have them.
PUBLISHED_NAMES = {
    "granitemoehybrid": {"full_attention": "attention", "linear_attention": "mamba"},
    "qwen4_exp_text": {"indexed_attention": "full_attention"},
}


def write_vocabulary(model):
    model.gguf_writer.add_tokenizer_model("gpt2")
    model.gguf_writer.add_tokenizer_pre("smollm")
    added = json.loads((model.dir_model / "tokenizer.json").read_text(encoding="utf-8"))["added_tokens"]
    model.gguf_writer.add_token_list(byte_tokens() + [each["content"] for each in added])
    model.gguf_writer.add_token_types([1] * 256 + [3] * len(added))
    if sees(model.dir_model):
        settings = json.loads((model.dir_model / "tokenizer_config.json").read_text())
        model.gguf_writer.add_chat_template(settings["chat_template"])


def sees(folder):
    return (folder / "preprocessor_config.json").exists()


def write_unigrams(model):
    """The converter expects them only of XLM-RoBERTa, and finds these two settings only in SentencePiece's file."""
    model._xlmroberta_set_vocab()
    for key in ("add_space_prefix", "remove_extra_whitespaces"):
        model.gguf_writer.kv_data[0][f"tokenizer.ggml.{key}"].value = True


def as_published(config):
    if renamed := PUBLISHED_NAMES.get(config["model_type"]):
        config["layer_types"] = [renamed.get(kind, kind) for kind in config["layer_types"]]
    if "mlp" in config.get("layers_block_type", ()):
        letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-"}
        config["hybrid_override_pattern"] = "".join(map(letters.get, config["layers_block_type"]))
        del config["num_experts_per_tok"]
    return config


def convert(folder):
    config = as_published(json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config))
    load = conversion.ModelBase.load_hparams
    conversion.ModelBase.load_hparams = staticmethod(lambda *_, **__: json.loads(json.dumps(config)))
    if sees(folder):
        name = conversion.get_model_architecture(config, conversion.ModelType.MMPROJ)
        kind = conversion.get_model_class(name, mmproj=True)
        kind(folder, gguf.LlamaFileType.ALL_F32, folder / "mmproj.gguf").write()
    name = conversion.get_model_architecture(config, conversion.ModelType.TEXT)
    kind = conversion.get_model_class(name if sees(folder) else config["architectures"][0])
    kind.no_mtp = sys.argv[2] == "none"
    kind.mtp_only = sys.argv[2] == "only"
    kind._is_tokenizer_xlmroberta = lambda _: False  # Nomic's asks, and does not know the tiny one.
    model = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf")
    model = getattr(model, "impl", model)
    vocabulary = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]["type"]
    if vocabulary == "BPE":
        model.set_vocab = lambda: write_vocabulary(model)
    elif vocabulary == "Unigram":
        model.set_vocab = lambda: write_unigrams(model)
    model.write()
    conversion.ModelBase.load_hparams = load


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    for folder in map(Path, sys.argv[3:]):
        try:
            convert(folder)
        except Exception:
            (folder / "refusal.txt").write_text(traceback.format_exc())
