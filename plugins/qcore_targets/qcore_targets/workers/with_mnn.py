"""Convert or run a model with MNN."""

import json
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np


def convert(commands: list[list[str]]) -> None:
    # Not MNN.tools.mnnconvert: importing that runs pip, and reports each use to a server.
    tools = import_module("_tools")
    for arguments in commands:
        tools.mnnconvert(["mnnconvert", *arguments])


def run(model: str, inputs: list[str], outputs: list[str]) -> None:
    mnn = import_module("MNN")
    module, expr = mnn.nn.load_module_from_file(model, inputs, outputs), mnn.expr
    for line in sys.stdin:
        arrays = [x.astype(np.float32 if x.dtype.kind == "f" else np.int32) for x in np.load("in.npz").values()]
        given = [
            expr.const(x, list(x.shape), expr.NCHW, expr.float if x.dtype.kind == "f" else expr.int) for x in arrays
        ]
        start = time.perf_counter()
        results = [expr.convert(result, expr.NCHW) for result in module.forward(given)]
        found = [np.array(result.read()) for result in results]
        Path("milliseconds").write_text(str(1000 * (time.perf_counter() - start)), encoding="ascii")
        np.savez("out.npz", *found)
        print(line, end="", flush=True)  # noqa: T201


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    if "commands" in request:
        convert(**request)
    else:
        run(**request)
