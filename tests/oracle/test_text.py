"""Token ids, text and sampling against transformers."""

import json

import numpy as np
import pytest
import torch
from scripting import as_sentence_pieces, prompt_of, with_template
from tiny_model import write_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import bitmill

ATOMS = ["a", "b c", " ", "  ", "\n", "é", "語", "😀", "<|im_end|>", "<extra>"]
TEMPLATE = """{%- for m in messages %}
    {{- '<|im_start|>' + m.role | title }} {{ m.thinking is defined }} {{ m.name is defined }}
    {% generation %}{{ m.content | trim }}{% endgeneration %}{{ m.args | default({}) | tojson(indent=1) }}
    {{- eos_token }}
{% endfor %}"""


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}, None])
def test_ids_and_text(tmp_path, settings):
    llama = (
        {} if settings is None else {"tokenizer": as_sentence_pieces, "tokenizer_class": "LlamaTokenizer"} | settings
    )
    named = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|im_end|>") | {"sep_token": "<extra>"}
    model, theirs = with_template(tmp_path, TEMPLATE, **llama, **named), AutoTokenizer.from_pretrained(tmp_path)
    rng = np.random.default_rng(0)
    for _ in range(300):
        ids = theirs.encode(text := "".join(rng.choice(ATOMS, 5)))
        assert (model.encode(text), model.decode(ids)) == (ids, theirs.decode(ids))
    chat = [
        {"role": "user", "content": " é\n", "name": None},
        {"role": "assistant", "content": "b", "reasoning_content": "c", "args": {"x": ["語"]}},
    ]
    assert prompt_of(model, chat) == theirs.apply_chat_template(chat, continue_final_message=True)["input_ids"]
    chat.append(chat[0])
    assert prompt_of(model, chat) == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def test_the_models_own_penalty_and_suppressed_tokens(tmp_path):
    own = {"repetition_penalty": 1.8, "suppress_tokens": [*range(128, 258)], "eos_token_id": 257}
    (write_model(tmp_path, intermediate_size=160) / "generation_config.json").write_text(json.dumps(own))
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path).generate(torch.tensor([[*b"Once"]]), max_new_tokens=20)
    assert bitmill.load(tmp_path, bits=16).generate("Once", raw=True, max_tokens=20).encode() == bytes(
        theirs[0, 4:].tolist()
    )
