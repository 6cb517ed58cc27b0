"""qcore's GGUF files beside `llama-quantize` with an importance matrix. It prints a row of JSON for each type.

python benchmarks/llama_cpp.py YARDSTICK IQ4_NL Q4_0      (llama.cpp's programs must be on PATH)
python benchmarks/llama_cpp.py YARDSTICK IQ4_NL --max-size 91.7MB
python benchmarks/llama_cpp.py YARDSTICK Q4_K_M --model smollm2-1.7b --window 256 --no-code

Both quantizers read 32 windows, the peer's of 512 tokens. The other text is source code from Python's standard library.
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
    on_code = llama.score(model, file, code)["kl"] if code else None
    return llama.score(model, file) | {"kl_on_code": on_code, "tokens_a_second": speed, "text": log[:120]}


def measure(stick, kind, options):
    llama = import_module("llama")
    folder = llama.build(options.model)
    code = None if options.no_code else Path(argparse.__file__)
    file = folder / f"qcore-{options.max_size or kind}.gguf"
    job = [llama.MODELS[options.model], "--data", folder / "calibration.txt", "--samples", "32", "-o", file]
    job += ["--reader", f"processor:length={options.window}"]
    if options.max_size:
        report, cost = stick.metered("search", *job, "--max-size", options.max_size)
    else:
        report, cost = stick.metered("quantize", *job, "--backend", f"gguf:type={kind}")
    file.with_suffix(".json").write_text(json.dumps(report))
    files = {"qcore": file, "peer": llama.peer(options.model, kind)}
    return {"type": kind, **cost} | {name: figures(llama, options.model, one, code) for name, one in files.items()}


if __name__ == "__main__":
    parser = yard.parser(__doc__)
    parser.add_argument("types", nargs="+")
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--max-size", help="let `qcore search` choose the types; only the peer keeps the given one")
    parser.add_argument("--window", type=int, default=512, help="the tokens in each of qcore's samples")
    parser.add_argument("--no-code", action="store_true", help="leave out the other text")
    arguments = parser.parse_args()
    for chosen in arguments.types:
        print(json.dumps(measure(yard.Yard(arguments), chosen, arguments)), flush=True)
