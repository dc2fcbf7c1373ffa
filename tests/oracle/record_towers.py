"""Writes the files of tests/golden/towers that are missing, from transformers and its processors."""

import copy
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText

sys.path.append(str(Path(__file__).parents[1] / "helpers"))

from families import GOLDEN, SIZES, model_type
from towers import ID, PICTURES, RECORDED, TAIL, TEXT, TOWERS, write_tower

PROMPT = (
    "<|im_start|>user\n{}What is this?<|im_end|>\n<|im_start|>assistant\nFog.<|im_end|>\n"
    "<|im_start|>user\nAnd{}this?<|im_end|>\n<|im_start|>assistant\n"
)


def describe(case, folder):
    settings = copy.deepcopy(TOWERS[case])
    del settings["image_processor"]
    settings["text_config"] = copy.deepcopy(SIZES) | TEXT | settings["text_config"]
    AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type(case), **settings)).save_pretrained(folder)
    shapes = {name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()}
    return {"config": json.loads((folder / "config.json").read_text()), "shapes": shapes}


def their_inputs(config, settings, images):
    """The pixels, and each image's text. Whole processors need torchvision, so their parts are called."""
    kind = config.model_type
    options = {"return_tensors": "pt"}
    if kind in ("idefics3", "smolvlm"):
        inputs = transformers.Idefics3ImageProcessorPil(**settings)([images], return_row_col_info=True, **options)
        vision = config.vision_config
        own = SimpleNamespace(fake_image_token="<fake_token_around_image>", global_image_tag="<global-img>")
        own.image_token = "<image>"
        own.image_seq_len = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
        texts = [transformers.Idefics3Processor.replace_image_token(own, inputs, at) for at in range(len(images))]
        return {"pixel_values": inputs["pixel_values"]}, texts
    if kind == "gemma3":
        text = f"\n\n<start_of_image>{'<image_soft_token>' * config.mm_tokens_per_image}<end_of_image>\n\n"
        pixels = transformers.Gemma3ImageProcessorPil(**settings)(images, **options)["pixel_values"]
        return {"pixel_values": pixels}, [text] * len(images)
    if kind.startswith("gemma4"):
        # The unified model's processor joins each 3 by 3 patches into one.
        joined = {"patch_size": 3 * settings["patch_size"], "pooling_kernel_size": 1} if kind != "gemma4" else {}
        inputs = dict(transformers.Gemma4ImageProcessorPil(**settings | joined)(images, **options))
        return inputs, [f"<|image>{'<|image|>' * count}<image|>" for count in inputs.pop("num_soft_tokens_per_image")]
    if kind == "mistral3":
        patch = settings["patch_size"]
        inputs = transformers.PixtralImageProcessorPil(**settings)(images, patch_size=2 * patch, **options)
        grids = (inputs["image_sizes"] // (2 * patch)).tolist()
        return inputs, [
            (("[IMG]" * across + "[IMG_BREAK]") * down)[: -len("BREAK]")] + "END]" for down, across in grids
        ]
    inputs = transformers.Qwen2VLImageProcessorPil(**copy.deepcopy(settings))(images, **options)
    counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
    return inputs, [f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in counts]


@torch.no_grad()
def their_logits(folder):
    model, loading = AutoModelForImageTextToText.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True, dtype=torch.float32
    )
    assert not loading["missing_keys"]
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    inputs, texts = their_inputs(model.config, settings, PICTURES)
    ids = torch.tensor([Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROMPT.format(*texts)).ids + TAIL])
    is_image = torch.isin(ids, torch.tensor([ID["<image_soft_token>"], ID["<|image|>"], ID["<|image_pad|>"]]))
    if is_image.any():
        inputs = {
            **inputs,
            "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids": is_image.long(),
        }
    return model(ids, **inputs).logits[0, -len(TAIL) - 1 : -1].numpy()


if __name__ == "__main__":
    (GOLDEN / "towers").mkdir(exist_ok=True)
    for case in TOWERS:
        if not (file := GOLDEN / "towers" / f"{case}.json").exists():
            with tempfile.TemporaryDirectory() as temporary:
                golden = describe(case, folder := Path(temporary))
                logits = their_logits(write_tower(folder, golden, case))
            golden["logits"] = logits[RECORDED].astype(float).round(5).tolist()
            parts = ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in golden.items())
            file.write_text(f"{{\n{parts}\n}}\n", encoding="utf-8")
