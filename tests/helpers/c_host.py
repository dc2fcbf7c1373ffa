"""Builds and runs `host.c`, with ONNX Runtime's own library. `ORT_INCLUDE` is the folder of its headers."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import manual
import onnxruntime


class Run(NamedTuple):
    session_seconds: float
    prompt_seconds: float
    answer_seconds: float
    peak_bytes: int
    mapped: set[str]


def build(folder):
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (folder / "libonnxruntime.so.1").unlink(missing_ok=True)
    (folder / "libonnxruntime.so.1").symlink_to(library)
    (folder / "example.c").write_text(*manual.examples("docs/onnx.md", "c"))
    flags = ["-O2", "-Wall", "-Werror", f"-I{folder}", f"-I{os.environ['ORT_INCLUDE']}", f"-Wl,-rpath,{folder}"]
    subprocess.run(["cc", Path(__file__).with_name("host.c"), library, *flags, "-o", folder / "host"], check=True)
    return folder / "host"


def run(host, model, prompt, answer, logits=os.devnull, threads=2, head_size=64):
    arguments = map(str, (host, model, threads, head_size, prompt, answer, logits))
    printed = subprocess.run(list(arguments), stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return Run(*map(float, printed[:3]), int(printed[3].split()[1]) * 1024, {Path(each).name for each in printed[4:]})
