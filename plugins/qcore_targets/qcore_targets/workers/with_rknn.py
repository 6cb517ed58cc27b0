"""Compile a Q/DQ model with rknn-toolkit2, and export it or run it in the simulator."""

import json
import sys
from importlib import import_module

import numpy as np


def main(model: str, platform: str, export: str | None = None) -> None:
    toolkit = import_module("rknn.api").RKNN(verbose=True)
    # Level 3 rewrites layers in ways that lose their scales, and then runs them in float16.
    toolkit.config(target_platform=platform, optimization_level=2)
    if toolkit.load_onnx(model=model) or toolkit.build(do_quantization=False):
        sys.exit(1)
    if export and toolkit.export_rknn(export):
        sys.exit(1)
    if not export and toolkit.init_runtime():
        sys.exit(1)
    for line in sys.stdin:
        arrays = list(np.load("in.npz").values())
        np.savez("out.npz", *toolkit.inference(arrays, data_format=["nchw"] * len(arrays)))
        print(line, end="", flush=True)  # noqa: T201


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
