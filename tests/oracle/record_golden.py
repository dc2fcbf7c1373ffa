"""Writes the files of tests/golden that are missing, from transformers."""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.numpy import load_file
from transformers import AutoConfig, AutoModelForCausalLM

sys.path.append(str(Path(__file__).parents[1]))

from families import CASES, GOLDEN, IDS, RECORDED, SIZES, model_type, write_case


def describe(case, folder):
    """The config and the tensors' shapes, as the installed transformers saves them."""
    config = AutoConfig.for_model(model_type(case), **SIZES | CASES[case])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    shapes = {name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()}
    return {"config": json.loads((folder / "config.json").read_text()), "shapes": shapes}


@torch.no_grad()
def their_logits(folder, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options)
    return model(torch.from_numpy(IDS)[None]).logits[0].numpy()


def record(case, folder):
    golden = describe(case, folder)
    golden["logits"] = their_logits(write_case(folder, golden))[RECORDED].astype(float).round(5).tolist()
    parts = ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in golden.items())
    (GOLDEN / f"{case}.json").write_text(f"{{\n{parts}\n}}\n", encoding="utf-8")


if __name__ == "__main__":
    GOLDEN.mkdir(exist_ok=True)
    for case in CASES:
        if not (GOLDEN / f"{case}.json").exists():
            with tempfile.TemporaryDirectory() as folder:
                record(case, Path(folder))
