"""Writes the manual's tables and the README's chart, from the files in `results`.

python benchmarks/summary.py
"""

import re
from pathlib import Path

import report

ROOT = Path(__file__).parent.parent
CPUS = {"znver3": "Zen 3", "znver4": "Zen 4", "znver5": "Zen 5", "icelake-server": "Ice Lake"}
PEERS = {"ik": "ik_llama.cpp"}
MODELS = {
    "granite-3.1-1b-a400m-instruct": "Granite 1B",
    "Granite-1B": "Granite 1B",
    "Llama-3.1-8B-4-layers": "4 layers of Llama 8B",
    "Llama-3.1-8B-8-layers": "8 layers of Llama 8B",
    "Qwen3-30B-A3B-12-layers": "12 layers of Qwen3-30B-A3B",
}
HEADLINE_MODELS = ("SmolLM2-1.7B", "Llama-3.1-8B-8-layers", "Qwen3-30B-A3B-12-layers", "Granite-1B")
TWO = {"Threads": "2"}


def latest(name, wanted=None):
    """The rows with these values, from the run that has the newest of them."""
    rows = [row for row in report.read(name) if row.items() >= (wanted or {}).items()]
    newest = max(rows, key=lambda row: row["Date"])
    return [row | {"CPU": CPUS.get(row["CPU"], row["CPU"])} for row in rows if row["CPU"] == newest["CPU"]]


def table(rows, columns=None):
    columns = columns or list(rows[0])
    lines = [columns, ["---"] * len(columns), *([row[column] for column in columns] for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def spelt(file):
    model, kind = re.fullmatch(r"(.*?)(?:-(I?Q\d.*))?", file).groups()
    return ", ".join(filter(None, (MODELS.get(model, model), kind)))


def in_brackets(cell):
    return re.search(r"\((.*)\)", cell)[1]


def peer_in(cell):
    return PEERS.get(name := in_brackets(cell), name)


def speed_ups():
    def row(work, source, peer, decode, prefill):
        return {
            "Work": work,
            "CPU": source["CPU"],
            "Beside": peer,
            "Decode speed-up": decode,
            "Prefill speed-up": prefill,
        }

    def whole_model(work, name, file):
        (found,) = latest(name, TWO | {"File": file})
        peer = " or ".join(sorted({peer_in(found[f"{phase}, tokens/s"]) for phase in ("Decode", "Prefill")}))
        return row(work, found, peer, found["Decode speed-up"], found["Prefill speed-up"])

    def layer(work, name, wanted, batch):
        (decode,), (prefill,) = (latest(name, TWO | wanted | {batch: rows}) for rows in ("1", "128"))
        return row(work, decode, "ONNX Runtime", decode["Speed-up"], prefill["Speed-up"])

    def with_peer(work, found):
        return row(work, found, peer_in(found["Tokens/s"]), found["Speed-up"], "")

    (many,) = latest("engine batches", {"Model": "Llama-3.1-8B-8-layers-Q4_K_M", "Requests": "16"})
    fastest = max(("llama.cpp", "ik_llama.cpp"), key=lambda peer: int(many[peer].split()[0]))
    (drafted,) = latest("speculative peers", {"Answer": "New code"})
    (large,) = latest("offload peers")
    (genai,) = latest("onnx model", {"Model": "SmolLM2-135M, 4 bits"})
    (encoder,) = latest("embed", {"Engine": "ONNX Runtime, int8"})
    (image,) = latest("images", {"Photo": "12 megapixels"})
    square = {"N x K": "4096 x 4096"}
    return [
        *(whole_model(spelt(file), "model", file) for file in (f"{model}-Q4_K_M" for model in HEADLINE_MODELS)),
        whole_model("Qwen3.5-0.8B's shapes, Q4_0", "families", "Qwen3.5-0.8B-Q4_0"),
        row("8 layers of Llama 8B, 16 requests at once", many, fastest, in_brackets(many[fastest]), ""),
        with_peer("SmolLM2-1.7B writes code, with a draft model", drafted),
        with_peer(f"{large['GB']} GB of Qwen3-30B-A3B in {large['Free memory, GB']} GB of memory", large),
        row("SmolVLM-256M, a photo of 12 megapixels", image, "llama.cpp", "", image["Speed-up"]),
        row(
            "SmolLM2-135M in onnxruntime-genai",
            genai,
            "ONNX Runtime",
            genai["Decode speed-up"],
            genai["Prefill speed-up"],
        ),
        row("all-MiniLM-L6-v2, 8 bits", encoder, "ONNX Runtime", "", encoder["bitmill's speed-up"]),
        layer("A 4096 x 4096 layer, 2 bits", "matmul headline", square | {"Weights": "2 bits, block 64"}, "M"),
        layer("A 4096 x 4096 layer, 4 bits", "matmul headline", square | {"Weights": "4 bits, block 32"}, "M"),
        layer(
            "Granite's experts, 4 bits",
            "moe beside qmoe",
            {"Shape": "Granite 1B", "Weights": "4 bits, block 32"},
            "Tokens",
        ),
    ]


def models():
    rows = [*latest("model", TWO), *latest("grid types"), *latest("families", TWO)]
    columns = [
        "File",
        "CPU",
        "Decode, tokens/s",
        "Decode speed-up",
        "Of read limit",
        "Prefill, tokens/s",
        "Prefill speed-up",
    ]
    return table([row | {"File": spelt(row["File"])} for row in rows], columns)


def selection(name, *columns, **wanted):
    rows = [row | {key: spelt(row[key]) for key in ("File", "Model") if key in row} for row in latest(name, wanted)]
    return table(rows, [*columns, "CPU"])


def cores():
    rows = [row | {"Model": spelt(row["Model"])} for row in (*latest("replay decode"), *latest("replay prefill"))]
    return table(rows, ["Model", "Phase", "Cores", "Serial, barriers, tasks, ms", "Predicted", "Measured", "CPU"])


def sizes(model):
    """Quality does not depend on the CPU, so each setting has its latest row from any."""
    rows = sorted((row for row in report.read("sizes") if row["Model"] == model), key=lambda row: row["Date"])
    rows = sorted({(row["Quantizer"], row["Setting"]): row for row in rows}.values(), key=lambda row: float(row["MB"]))
    return table(
        rows, ["MB", "Quantizer", "Setting", "WikiText-2", "KL on chat", "Same top token", "Sums right, of 60"]
    )


TABLES = {
    "README.md": {"speed-ups": lambda: table(speed_ups())},
    "docs/benchmarks.md": {
        "models": models,
        "start": lambda: selection(
            "start", "File", "No cache, s", "Warm, s", "llama.cpp, s", "Peak memory when warm, MB"
        ),
        "batches": lambda: selection("engine batches", "Model", "Requests", "Tokens/s", "llama.cpp", "ik_llama.cpp"),
        "requests": lambda: selection(
            "engine requests", "Model", "Requests", "Tokens/s", "A step, over one request's", "Of prefill's rate"
        ),
        "speculative": lambda: selection(
            "speculative", "Draft", "Answer", "Tokens/s", "Without", "Speed-up", "Accepted"
        ),
        "speculative-peers": lambda: selection("speculative peers", "File", "Draft", "Answer", "Tokens/s", "Speed-up"),
        "offload-peers": lambda: selection("offload peers", "File", "GB", "Free memory, GB", "Tokens/s", "Speed-up"),
        "offload": lambda: selection(
            "offload",
            *("Model", "GB", "memory_gb", "Peak GB, first start and later", "Experts found in memory"),
            *("Tokens/s", "In memory", "Bare read, ms", "Over the larger time"),
        ),
        "images": lambda: selection(
            "images", "File", "Photo", "Prompt's tokens, ours and theirs", "Seconds", "llama.cpp", "Speed-up"
        ),
        "cores": cores,
        "genai": lambda: selection("onnx model", "Model", "Decode speed-up", "Prefill speed-up", "Resident MB"),
        "compiled": lambda: selection("compiled", "Model", "Session, seconds", "Peak MB", "Decode speed-up"),
        "encoder": lambda: selection("embed", "Engine", "Paragraphs/s", "Lowest cosine with float32"),
        "pytorch": lambda: selection("pytorch", "Model", "Tokens/s", "Floats", "torchao"),
    },
    "docs/quantizing.md": {
        "granite": lambda: sizes("granite-3.1-1b-a400m-instruct"),
        "dense": lambda: sizes("SmolLM2-1.7B-Instruct"),
        "smol": lambda: sizes("SmolLM2-135M-Instruct"),
        "trellis": lambda: selection("trellis speed", "Bits", "Levels of", "Decode, 2 threads", "Prefill, 2 threads"),
    },
}


def filled(page):
    """Its text, with each table between the markers that name it."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.sub(r"(?s)(<!-- (\S+) -->\n).*?(<!-- end -->)", lambda m: f"{m[1]}{TABLES[page][m[2]]()}\n{m[3]}", text)


def draw_chart():
    import matplotlib.pyplot as plt

    rows = speed_ups()
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "bitmill", "font.size": 9}
    figure, axes = plt.subplots(figsize=(8, 5.2), layout="constrained")
    for offset, phase, colour in ((-0.2, "Decode", "#2a6f97"), (0.2, "Prefill", "#e09f3e")):
        bars = {
            at + offset: float(row[f"{phase} speed-up"][:-1]) for at, row in enumerate(rows) if row[f"{phase} speed-up"]
        }
        axes.bar_label(axes.barh(list(bars), list(bars.values()), 0.38, color=colour, label=phase), fmt=" %.1fx")
    axes.set_yticks(
        range(len(rows)), [f"{row['Work']}\nbeside {row['Beside']}, on {row['CPU']}" for row in rows], size=8
    )
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed-up over the peer, on two cores")
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    for page in TABLES:
        (ROOT / page).write_text(filled(page), encoding="utf-8")
    draw_chart()
