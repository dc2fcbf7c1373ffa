"""A tiny random encoder on disk."""

import json

from families import read_golden, write_case

from bitmill.engine.batch import ScheduledTokens

START, END = 256, 257


def rows_of(encoder, ids, second_text=None):
    decoder = encoder.loaded.decoder
    return decoder.step([ScheduledTokens(decoder.sequence(), list(ids), len(ids), second_text)])


def write_encoder(folder, case="bert", ranks=False, pooling=None, modules=("Normalize",), **settings):
    golden = read_golden(case)
    golden["shapes"] = {name: shape for name, shape in golden["shapes"].items() if ranks or "classifier" not in name}
    write_case(folder, golden)
    description = json.loads((folder / "tokenizer.json").read_text())
    description["post_processor"] = {
        "type": "BertProcessing",
        "cls": ["<|im_start|>", START],
        "sep": ["<|im_end|>", END],
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
    if pooling:
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
        (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
        paths = {"Transformer": "", "Pooling": "1_Pooling"} | dict.fromkeys(modules, "2")
        listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in paths.items()]
        (folder / "modules.json").write_text(json.dumps(listed))
    return folder
