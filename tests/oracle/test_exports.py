"""A real model, written for other programs."""

import gguf
import onnxruntime_genai as og

import bitmill

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_gguf_file_names_the_pre_tokenizer_that_llama_cpps_converter_does(tmp_path):
    bitmill.quantize_model(SMOL, path := tmp_path / "smol.gguf", bits=8)
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents() == "smollm"
    assert "Paris" in bitmill.load(path).generate("What is the capital of France?", max_tokens=12)


def test_genai_runs_an_onnx_file(tmp_path):
    bitmill.quantize_model(SMOL, tmp_path / "model.onnx")
    model = og.Model(str(tmp_path))
    tokenizer, parameters = og.Tokenizer(model), og.GeneratorParams(model)
    parameters.set_search_options(max_length=30)
    generator = og.Generator(model, parameters)
    prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    generator.append_tokens(tokenizer.encode(prompt))
    while not generator.is_done():
        generator.generate_next_token()
    assert "Paris" in tokenizer.decode(generator.get_sequence(0))
