"""A model for stock ONNX Runtime, with what onnxruntime-genai needs beside it."""

import contextlib
import importlib.util
import json
import shutil
from pathlib import Path
from typing import Any, BinaryIO

from numpy.typing import NDArray

from bitmill.base import atomic
from bitmill.base.model_files import ModelFile
from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.checkpoints.exporter import Exporter
from bitmill.checkpoints.genai import external_data
from bitmill.checkpoints.genai.graph_writer import MICROSOFT, Translation, inexpressible
from bitmill.graph.operations import Attention
from bitmill.graph.recording import Graph
from bitmill.text.processor import TextProcessor

_BESIDE = (ModelFile.GENAI_CONFIG, ModelFile.TOKENIZER, ModelFile.TOKENIZER_CONFIG)
_OPSET = 21
_IR_VERSION = 10


class OnnxExporter(Exporter):
    def __init__(self, source: Checkpoint) -> None:
        self.source = source
        if not importlib.util.find_spec("onnx"):
            raise ValueError("Writing ONNX files needs the onnx package: pip install 'bitmill[onnx]'.")
        if lacking := inexpressible(source.graph()):
            model_type = source.config.get("model_type", str)
            raise ValueError(f"bitmill does not write this {model_type} model as ONNX, because of {lacking}.")

    @staticmethod
    def paths(path: Path) -> list[Path]:
        return [*(path.parent / name for name in _BESIDE), external_data.data_path(path), path]

    def write(self, model: Checkpoint, path: Path) -> int:
        graph = model.graph()
        config, tokenizer, tokenizer_config, data, _ = self.paths(path)
        with data.open("wb") as file:
            description, nbytes = _described(graph, model, file)
        path.write_bytes(description)
        processor = TextProcessor(model.text, model.config)
        config.write_text(json.dumps(_genai_config(graph, processor, path.name), indent=1), encoding="utf-8")
        tokenizer.write_text(model.text.tokenizer, encoding="utf-8")
        entries = {"tokenizer_class": "PreTrainedTokenizerFast", **model.text.tokenizer_config.entries}
        tokenizer_config.write_text(json.dumps(entries, indent=1), encoding="utf-8")
        return nbytes

    def install(self, staged: Path, path: Path) -> None:
        """Another model's tokenizer and settings must not be used with it, so those go first and come last."""
        config, *texts, _, _ = zip(self.paths(staged), self.paths(path), strict=True)
        with contextlib.suppress(FileNotFoundError):
            if any(new.read_bytes() != old.read_bytes() for new, old in (config, *texts)):
                shutil.copymode(config[1], config[0])
                config[1].unlink()
        for new, old in texts:
            atomic.install(new, old)
        external_data.install(staged, path)
        atomic.install(*config)


def _described(graph: Graph, model: Checkpoint, data: BinaryIO) -> tuple[bytes, int]:
    """The model's own file, and the bytes of its tensors. The larger ones go to `data`."""
    from onnx import TensorProto, helper, numpy_helper

    initializers = []
    sizes = []

    def keep(name: str, array: NDArray[Any]) -> None:
        initializers.append(external_data.move_out(numpy_helper.from_array(array, name), data))
        sizes.append(array.nbytes)

    def caches(name: str, length: str) -> list[Any]:
        heads = graph.all_of(Attention)[0].heads
        shape: list[str | int] = ["batch", heads.kv_heads, length, heads.size]
        names = (f"{name}.{layer}.{part}" for layer in range(len(graph.layer_stages)) for part in ("key", "value"))
        return [helper.make_tensor_value_info(each, TensorProto.FLOAT, shape) for each in names]

    nodes = [
        helper.make_node(
            node.operator, node.inputs, node.outputs, node.outputs[0], domain=node.domain, **node.attributes
        )
        for node in Translation(graph, model.tensors, keep).nodes
    ]
    inputs = [
        helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "new"]),
        helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "all"]),
        *caches("past", "earlier"),
    ]
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "new", graph.vocabulary])
    whole = helper.make_model(
        helper.make_graph(nodes, "decoder", inputs, [logits, *caches("present", "all")], initializers),
        opset_imports=[helper.make_opsetid("", _OPSET), helper.make_opsetid(MICROSOFT, 1)],
        ir_version=_IR_VERSION,
        producer_name="bitmill",
    )
    return whole.SerializeToString(), sum(sizes)


def _genai_config(graph: Graph, processor: TextProcessor, filename: str) -> dict[str, Any]:
    heads = graph.all_of(Attention)[0].heads
    own = processor.generation
    eos_ids = sorted(processor.eos_ids) or [0]
    decoder = {
        "filename": filename,
        "session_options": {"provider_options": []},
        "hidden_size": graph.hidden_size,
        "num_hidden_layers": len(graph.layer_stages),
        "num_attention_heads": heads.queries,
        "num_key_value_heads": heads.kv_heads,
        "head_size": heads.size,
        "inputs": {"input_ids": "input_ids", "attention_mask": "attention_mask"}
        | {f"past_{part}_names": f"past.%d.{part}" for part in ("key", "value")},
        "outputs": {"logits": "logits"} | {f"present_{part}_names": f"present.%d.{part}" for part in ("key", "value")},
    }
    model = {
        "type": "llama",  # To genai, that is any plain decoder.
        "vocab_size": graph.vocabulary,
        "context_length": graph.context,
        "bos_token_id": [*processor.tokenizer.start, *eos_ids][0],
        "eos_token_id": eos_ids,
        "pad_token_id": eos_ids[0],
        "decoder": decoder,
    }
    search = {
        "max_length": graph.context,
        "past_present_share_buffer": True,
        "repetition_penalty": own.sampling["repetition_penalty"],
    }
    if own.sampling["temperature"]:
        search |= {"do_sample": True} | {name: own.sampling[name] for name in ("temperature", "top_k", "top_p")}
    return {"model": model, "search": search}
