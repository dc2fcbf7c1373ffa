"""Tiny drafters, with random weights."""

import json

import numpy as np
from engines import request_for
from families import read_golden, seeded_tensor
from safetensors.numpy import save_file

from bitmill.engine.batch import ScheduledTokens

WIDTH = 64


def write_assistant(folder, case="gemma4"):
    """Writes one for a case of Gemma 4, laid out as transformers saves it."""
    target = read_golden(case)["config"]
    text = target.get("text_config", target) | {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "num_attention_heads": 2}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "final_logit_softcapping": None}
    text |= {"use_double_wide_mlp": False, "enable_moe_block": False}
    text["per_layer_config"] = {"1": next(iter(text["per_layer_config"].values()))}
    shapes = {"pre_projection.weight": (WIDTH, 192), "post_projection.weight": (96, WIDTH)}
    shapes |= {"model.embed_tokens.weight": (258, WIDTH), "model.norm.weight": (WIDTH,)}
    for layer, size in enumerate((16, 32)):
        own = {
            "self_attn.q_proj": (2 * size, WIDTH),
            "self_attn.o_proj": (WIDTH, 2 * size),
            "self_attn.q_norm": (size,),
        }
        own |= {"mlp.gate_proj": (80, WIDTH), "mlp.up_proj": (80, WIDTH), "mlp.down_proj": (WIDTH, 80)}
        own |= {
            f"{name}_layernorm": (WIDTH,) for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        }
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in own.items()}
        shapes[f"model.layers.{layer}.layer_scalar"] = (1,)
    folder.mkdir(parents=True)
    tensors = {name: seeded_tensor(f"assistant.{name}", shape) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = {"model_type": "gemma4_assistant", "architectures": ["Gemma4AssistantForCausalLM"], "text_config": text}
    (folder / "config.json").write_text(json.dumps(config | {"backbone_hidden_size": 96, "tie_word_embeddings": True}))
    return folder


def with_mtp_head(case, own):
    """Returns a checkpoint's tensors with a random head, whose block has the shapes of its second layer."""
    layer = {name.removeprefix("model.layers.1."): each for name, each in own.items() if "layers.1." in name}
    is_qwen = case.startswith("qwen")
    prefix = "mtp.layers.0." if is_qwen else "model.layers.2."
    names = [f"mtp.{name}" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")]
    names = names if is_qwen else [prefix + name for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
    shapes = {f"{name}.weight": shape for name, shape in zip(names, ([96], [96], [96, 192], [96]), strict=True)}
    shapes |= {prefix + name: each.shape for name, each in layer.items()}
    return own | {name: seeded_tensor(name, shape) for name, shape in shapes.items()}


def draft_logits(model, tokens, count, observed=1):
    """Returns the drafter's logits for so many greedy draft tokens, after it has seen the last `observed` sampled."""
    loaded, rows = model.loaded, []
    sequence = loaded.decoder.sequence()
    states = loaded.decoder.hidden_states([ScheduledTokens(sequence, tokens[:-1], observed)])
    proposer = model.engine._runners[loaded].scheduler._drafting.proposer(request_for(model, tokens, temperature=0))
    for token, state in zip(tokens[-observed:], states, strict=True):
        proposer.observe(token, state)
    head = loaded.draft.head
    loaded.draft.head = lambda *arguments: (head(*arguments), rows.append(arguments[2]))
    drafts = proposer.propose(sequence)
    for _ in range(count):
        next(drafts)
    loaded.draft.head = head
    return np.vstack(rows)
