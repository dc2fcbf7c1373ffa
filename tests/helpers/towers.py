"""A tiny model of every family that sees, a chat with two images, and the logits that transformers gave for it.

The settings have the keys of the published ones, with small sizes. `python tests/oracle/record_towers.py` writes the
files of `golden/towers`.
"""

import base64
import io
import json

import gguf
import numpy as np
from families import (
    DELTA_NET,
    GEMMA3,
    GEMMA4,
    GEMMA_EXPERTS,
    GOLDEN,
    KEYS_AS_VALUES,
    M_ROPE,
    MINISTRAL,
    PER_LAYER,
    SHARED_KV,
    SIX_LAYERS,
    seeded_tensor,
)
from gguf_files import write_gguf, write_llama
from PIL import Image, ImageDraw, ImageFont
from safetensors.numpy import load_file, save_file
from tiny_model import SPECIALS, byte_tokens, write_tokenizer

from bitmill.engine.request_factory import RequestFactory
from bitmill.text.sampling_params import SamplingParams

IMAGE_TOKENS = """
    <pad> <image> <fake_token_around_image> <global-img> <start_of_image> <end_of_image> <image_soft_token> <|image>
    <|image|> <image|> <|vision_start|> <|image_pad|> <|vision_end|> [IMG] [IMG_BREAK] [IMG_END]
""".split()  # noqa: SIM905
ID = {token: id for id, token in enumerate(IMAGE_TOKENS, 258)}
VOCABULARY = 258 + len(IMAGE_TOKENS)
TAIL = list(b"Well.")  # The logits before each of these tokens are compared.
RECORDED = np.s_[:, ::8]

TEXT = {"vocab_size": VOCABULARY, "max_position_embeddings": 2048}
SIZES = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 4, "patch_size": 4}
QWEN = {"hidden_size": 64, "intermediate_size": 80, "depth": 4, "num_heads": 4, "patch_size": 4, "out_hidden_size": 96}
QWEN_IDS = {"image_token_id": ID["<|image_pad|>"], "vision_start_token_id": ID["<|vision_start|>"]}
QWEN_PROCESSOR = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 1024, "longest_edge": 6400}}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
GEMMA4_TOWER = SIZES | {"num_key_value_heads": 4, "head_dim": 16, "position_embedding_size": 256}
GEMMA4_TEXT = GEMMA4 | {"pad_token_id": ID["<pad>"]}
GEMMA4_PROCESSOR = {"patch_size": 4, "max_soft_tokens": 70, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
PIXTRAL = {"model_type": "pixtral", "num_hidden_layers": 3, "image_size": 80, "head_dim": 16, "hidden_act": "silu"}
SEES_BOTH_WAYS = {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
IDEFICS = {
    "text_config": {"model_type": "llama"},
    "vision_config": SIZES | {"image_size": 32},
    "scale_factor": 2,
    "image_token_id": ID["<image>"],
    "pad_token_id": 0,
    "image_processor": HALVES | {"max_image_size": {"longest_edge": 32}, "size": {"longest_edge": 96}, "resample": 1},
}
TOWERS = {
    "idefics3": IDEFICS,
    "smolvlm": IDEFICS | {"scale_factor": 4},
    "gemma3": {
        "text_config": GEMMA3 | SIX_LAYERS | {"query_pre_attn_scalar": 32, "head_dim": 32},
        "vision_config": SIZES | {"image_size": 64, "vision_use_head": False},
        "mm_tokens_per_image": 64,  # More than the window of its sliding layers.
        "image_token_index": ID["<image_soft_token>"],
        "image_processor": HALVES | {"size": {"height": 64, "width": 64}, "resample": 2, "image_seq_length": 64},
    },
    "gemma4": {
        "text_config": GEMMA4_TEXT | SHARED_KV | PER_LAYER | {"vocab_size_per_layer_input": VOCABULARY},
        "vision_config": GEMMA4_TOWER | {"use_clipped_linears": True},
        "image_token_id": ID["<|image|>"],
        "image_processor": GEMMA4_PROCESSOR,
    },
    "gemma4-large": {
        "text_config": GEMMA4_TEXT | KEYS_AS_VALUES | GEMMA_EXPERTS | SEES_BOTH_WAYS,
        "vision_config": GEMMA4_TOWER | {"standardize": True},
        "image_token_id": ID["<|image|>"],
        "image_processor": GEMMA4_PROCESSOR,
    },
    "gemma4_unified": {
        "text_config": GEMMA4_TEXT | KEYS_AS_VALUES | {"use_bidirectional_attention": "vision", "sliding_window": 90},
        "vision_config": {"patch_size": 4, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 80},
        "image_token_id": ID["<|image|>"],
        "image_processor": GEMMA4_PROCESSOR,
    },
    "mistral3": {
        "text_config": MINISTRAL | {"model_type": "ministral3"},
        "vision_config": SIZES | PIXTRAL,
        "image_token_index": ID["[IMG]"],
        "image_processor": CLIP | {"size": {"longest_edge": 80}, "patch_size": 4},
    },
    "qwen2_5_vl": QWEN_IDS
    | {
        "text_config": {"rope_parameters": M_ROPE},
        "vision_config": QWEN | {"window_size": 32, "fullatt_block_indexes": [1, 3]},
        "image_processor": QWEN_PROCESSOR | CLIP,
    },
    "qwen3_vl": QWEN_IDS
    | {
        "text_config": {"head_dim": 24, "rope_parameters": M_ROPE},
        "vision_config": QWEN | {"deepstack_visual_indexes": [1, 3], "num_position_embeddings": 49},
        "image_processor": QWEN_PROCESSOR | HALVES,
    },
    "qwen3_5": QWEN_IDS
    | {
        "text_config": DELTA_NET | {"rope_parameters": M_ROPE | {"mrope_section": [2, 1, 1]}},
        "vision_config": QWEN | {"num_position_embeddings": 49},
        "image_processor": QWEN_PROCESSOR | HALVES,
    },
}
IN_TEXT = {
    "idefics3": "<image>",
    "smolvlm": "<image>",
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
    "mistral3": "[IMG]",
    "qwen": "<|vision_start|><|image_pad|><|vision_end|>",
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def in_text(case):
    return next(text for start, text in IN_TEXT.items() if case.startswith(start))


def picture(width, height, seed=0):
    """Smooth, so that it survives scaling, and different everywhere."""
    coarse = np.random.RandomState(seed).randint(0, 256, (9, 9, 3)).astype(np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def sign(words, size=(800, 400)):
    image = Image.new("RGB", size, "white")
    centre = (size[0] / 2, size[1] / 2)
    ImageDraw.Draw(image).text(centre, words, "black", ImageFont.load_default(size[0] // 10), anchor="mm")
    return image


def file_of(image, kind="PNG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def base64_of(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def url_of(image):
    return f"data:image/png;base64,{base64_of(image)}"


def user(*parts):
    typed = ({"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts)
    return {"role": "user", "content": list(typed)}


PICTURES = [picture(131, 77, 1), picture(45, 102, 2)]
CHAT = [user(PICTURES[0], "What is this?"), {"role": "assistant", "content": "Fog."}, user("And", PICTURES[1], "this?")]


def read_golden(case):
    return json.loads((GOLDEN / "towers" / f"{case}.json").read_text(encoding="utf-8"))


def tensor_of(name, shape):
    if name.endswith(("put_min", "put_max")):
        return np.full(shape, (1 if name.endswith("max") else -1) * (1.5 + len(name) % 5 / 10), np.float32)
    if "patch" in name and len(shape) > 2 and "position" not in name:  # A convolution sums over all but one axis.
        return seeded_tensor(name, (shape[0], np.prod(shape[1:]))).reshape(shape)
    if "patch_ln" in name and name.endswith("weight"):
        return seeded_tensor(f"{name}.norm", shape)
    if name.endswith(("q_norm.weight", "k_norm.weight")):  # Gemma 4 does not scale its scores.
        return seeded_tensor(name, shape) / 2
    return seeded_tensor(name, shape)


def write_tower(folder, golden, case):
    folder.mkdir(exist_ok=True)
    tensors = {name: tensor_of(name, shape) for name, shape in golden["shapes"].items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(golden["config"]))
    (folder / "preprocessor_config.json").write_text(json.dumps(TOWERS[case]["image_processor"]))
    write_tokenizer(folder, IMAGE_TOKENS, TEMPLATE.replace("IMAGE", in_text(case)))
    return folder


def write_seeing_model(folder, case="qwen3_vl"):
    return write_tower(folder, read_golden(case), case)


def logits_after(model, chat=CHAT, tail=TAIL):
    """The logits before each token of the tail, through the engine."""
    factory = RequestFactory(model.loaded, SamplingParams(max_tokens=0), may_open_files=True)
    prompt = factory.encoded(chat)
    request = factory.request(prompt._replace(ids=prompt.ids + tail), len(prompt.ids))
    rows = []
    take = request.take
    request.take = lambda logits, drawn=None: (rows.append(logits.copy()), take(logits, drawn))
    model.engine.run(model.loaded, [request])
    return np.array(rows)


def write_gguf_pair(source, folder):
    """The tiny Idefics3 as a GGUF file and its mmproj, which has up and down swapped as early ones do."""
    folder.mkdir()
    tensors = load_file(source / "model.safetensors")
    text = {name.replace("text_model.", ""): each for name, each in tensors.items() if "vision" not in name}
    projector = {"mm.model.fc.weight": text.pop("model.connector.modality_projection.proj.weight")}
    tokens = {"tokens": byte_tokens() + SPECIALS + IMAGE_TOKENS, "token_type": [1] * 256 + [3] * (VOCABULARY - 256)}
    keys = {f"tokenizer.ggml.{key}": value for key, value in tokens.items()}
    keys |= {"llama.context_length": 2048, "llama.attention.layer_norm_rms_epsilon": 1e-6, "llama.vocab_size": None}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2)
    for name in (name for name in tensors if "vision" in name):
        swapped = name.replace("fc1", "fc0").replace("fc2", "fc1").replace("fc0", "fc2")
        projector[names.get_name(swapped, [".weight", ".bias"])] = tensors[name]
    sizes = {"image_size": 32, "patch_size": 4, "embedding_length": 64, "block_count": 2, "attention.head_count": 4}
    sizes |= {"projection_dim": 96, "projector.scale_factor": 2, "preproc_image_size": 96}
    own = {f"clip.vision.{key}": value for key, value in sizes.items()} | {"clip.projector_type": "idefics3"}
    model = write_llama(folder / "tiny-F32.gguf", text, metadata=keys)
    return model, write_gguf(folder / "mmproj-tiny-F32.gguf", projector, "clip", own)
