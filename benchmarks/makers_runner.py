"""The part of `makers.py` that needs the maker's package: run qcore's file, or without one the maker's own."""

import sys

import numpy as np


def in_mnn(file=None):
    import _tools  # MNN's commands wrap this, and also report each use to a server
    import MNN

    if file is None:
        _tools.mnnconvert(["mnnconvert", "-f", "ONNX", "--modelFile", "float.onnx", "--MNNModel", "float.mnn"])
        _tools.mnnquant(["mnnquant", "float.mnn", file := "maker.mnn", "settings.json"])
    module, expr = MNN.nn.load_module_from_file(file, [], []), MNN.expr

    def run(image):
        (logits,) = module.forward([expr.const(image, list(image.shape), expr.NCHW)])
        return np.array(expr.convert(logits, expr.NCHW).read())

    return run


def in_rknn(file=None):
    from rknn.api import RKNN

    toolkit = RKNN()
    toolkit.config(target_platform="rk3588", **({"optimization_level": 2} if file else {}))
    settings = {"do_quantization": False} if file else {"dataset": "samples.txt"}
    if toolkit.load_onnx(model=file or "float.onnx") or toolkit.build(**settings) or toolkit.init_runtime():
        sys.exit("rknn-toolkit2 cannot take the model.")
    return lambda image: toolkit.inference([image], data_format=["nchw"])[0]


if __name__ == "__main__":
    run = {"mnn": in_mnn, "rknn": in_rknn}[sys.argv[1]](*sys.argv[2:])
    np.save("logits.npy", np.concatenate([run(image[None]) for image in np.load("images.npy")]))
