"""Writes the files of tests/golden that are missing, from transformers."""

import copy
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.numpy import load_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

sys.path.append(str(Path(__file__).parents[1] / "helpers"))

from families import CASES, ENCODER_IDS, ENCODER_SIZES, ENCODERS, GOLDEN, IDS, RECORDED, SIZES, model_type, write_case

STAND_INS = {"kimi_k2": "deepseek_v3"}  # Its published code is a copy of that.


def describe(case, folder):
    return describe_settings(model_type(case), copy.deepcopy(SIZES | CASES[case]), folder)


def describe_settings(kind, settings, folder):
    """The config and the tensors' shapes, as the installed transformers saves them."""
    if "vision_config" in settings:
        settings = {"vision_config": settings.pop("vision_config"), "text_config": settings}
    config = AutoConfig.for_model(STAND_INS.get(kind, kind), **settings)
    model_class(config).from_config(config).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    integers = {name: tensor.tolist() for name, tensor in tensors.items() if tensor.dtype.kind == "i"}
    shapes = {name: tensor.shape for name, tensor in tensors.items() if name not in integers}
    return {"config": json.loads((folder / "config.json").read_text()), "shapes": shapes, "integers": integers}


def model_class(config):
    return AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM


@torch.no_grad()
def their_logits(folder, **options):
    kind = model_class(AutoConfig.from_pretrained(folder))
    model, loading = kind.from_pretrained(folder, attn_implementation="eager", output_loading_info=True, **options)
    assert not loading["missing_keys"]
    return model(torch.from_numpy(IDS)[None]).logits[0].numpy()


@torch.no_grad()
def describe_encoder(case, folder):
    """With its last hidden states, and its classifier's score."""
    name = "gemma3_text" if case == "embeddinggemma" else case
    kind = AutoModel if case in ("embeddinggemma", "nomic_bert") else AutoModelForSequenceClassification
    kind.from_config(AutoConfig.for_model(name, **ENCODER_SIZES | ENCODERS[case], num_labels=1)).save_pretrained(folder)
    shapes = {name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()}
    golden = {"config": json.loads((folder / "config.json").read_text()), "shapes": shapes}
    model = kind.from_pretrained(write_case(folder, golden))
    types = {"token_type_ids": (torch.arange(len(IDS)) >= 40).long()[None]} if case == "bert" else {}
    output = model(torch.from_numpy(ENCODER_IDS)[None], output_hidden_states=True, **types)
    hidden = output.hidden_states[-1][0, RECORDED[0].ravel(), ::4].numpy()
    score = "logits" in output and round(output.logits.item(), 5)
    return golden | {"hidden": hidden.astype(float).round(5).tolist(), "score": score}


def record(case, folder):
    if case in ENCODERS:
        golden = describe_encoder(case, folder)
    else:
        golden = describe(case, folder)
        golden["logits"] = their_logits(write_case(folder, golden))[RECORDED].astype(float).round(5).tolist()
        golden["config"]["model_type"] = model_type(case)
    parts = ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in golden.items() if value)
    (GOLDEN / f"{case}.json").write_text(f"{{\n{parts}\n}}\n", encoding="utf-8")


if __name__ == "__main__":
    GOLDEN.mkdir(exist_ok=True)
    for case in (*CASES, *ENCODERS):
        if not (GOLDEN / f"{case}.json").exists():
            with tempfile.TemporaryDirectory() as folder:
                record(case, Path(folder))
