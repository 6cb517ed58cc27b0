"""qcore's GGUF files beside `llama-quantize` with an importance matrix. It prints a row of JSON for each type.

python benchmarks/llama_cpp.py YARDSTICK IQ4_NL Q4_0      (llama.cpp's programs must be on PATH)
python benchmarks/llama_cpp.py YARDSTICK IQ4_NL --max-size 91.7MB

Both quantizers read 32 windows of 512 tokens. The other text is source code, from Python's standard library.
"""

import argparse
import json
import re
from importlib import import_module
from pathlib import Path

import yard


def figures(llama, model, file, code):
    """llama.cpp's own KL divergence on both texts, and what the file writes and how fast."""
    prompt = "-p", "The capital of France is", "-n", 48, "--temp", 0, "-no-cnv", "-t", llama.THREADS
    log = llama.llama("completion", "-m", file, *prompt)
    speed = float(re.findall(r"([\d.]+) tokens per second", log)[-1])
    on_code = llama.score(model, file, code)["kl"]
    return llama.score(model, file) | {"kl_on_code": on_code, "tokens_a_second": speed, "text": log[:120]}


def measure(stick, kind, options):
    llama = import_module("llama")
    folder = llama.build(options.model)
    (code := folder / "code.txt").write_bytes(Path(argparse.__file__).read_bytes())
    file = folder / f"qcore-{options.max_size or kind}.gguf"
    job = [llama.MODELS[options.model], "--data", folder / "calibration.txt", "--samples", "32", "-o", file]
    if options.max_size:
        _, cost = stick.metered("search", *job, "--max-size", options.max_size)
    else:
        _, cost = stick.metered("quantize", *job, "--backend", f"gguf:type={kind}")
    files = {"qcore": file, "peer": llama.peer(options.model, kind)}
    return {"type": kind, **cost} | {name: figures(llama, options.model, one, code) for name, one in files.items()}


if __name__ == "__main__":
    parser = yard.parser(__doc__)
    parser.add_argument("types", nargs="+")
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--max-size", help="let `qcore search` choose the types; only the peer keeps the given one")
    arguments = parser.parse_args()
    for chosen in arguments.types:
        print(json.dumps(measure(yard.Yard(arguments), chosen, arguments)), flush=True)
