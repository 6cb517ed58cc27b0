"""One peer quantizes a folder's model.onnx on its calibration.npz, and writes PEER.onnx beside them.

python benchmarks/rivals.py PEER FOLDER

Each is set to 8 bits, with a scale for each channel of the weights where it can, and imports no more than it needs.
"""

import sys
from pathlib import Path

import numpy as np
import onnx

BATCH = 8


def feeds(folder, model, size=BATCH):
    """In batches of the model's own size, if it fixes one."""
    size = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or size
    arrays = dict(np.load(folder / "calibration.npz"))
    starts = range(0, min(map(len, arrays.values())), size)
    return [{name: array[start : start + size] for name, array in arrays.items()} for start in starts]


def reads_tokens(model):
    return model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.INT64


def reader(batches):
    from onnxruntime.quantization import CalibrationDataReader

    class Reader(CalibrationDataReader):
        def __init__(self):
            self.waiting = iter(batches)

        def get_next(self):
            return next(self.waiting, None)

    return Reader()


def ort_static(folder, model, output):
    from onnxruntime.quantization import QuantType, quantize_static

    quantize_static(model, output, reader(feeds(folder, model)), per_channel=True, activation_type=QuantType.QUInt8)


def ort_dynamic(folder, model, output):
    from onnxruntime.quantization import quantize_dynamic

    model.graph.ClearField("value_info")  # the shapes of Gemm weights would no longer fit once it transposes them
    quantize_dynamic(model, output, per_channel=True)


def nncf(folder, model, output):
    import nncf

    samples, kind = feeds(folder, model, 1), nncf.ModelType.TRANSFORMER if reads_tokens(model) else None
    settings = {"subset_size": len(samples), "preset": nncf.QuantizationPreset.MIXED, "model_type": kind}
    onnx.save(nncf.quantize(model, nncf.Dataset(samples), **settings), output)


def aimet(folder, model, output):
    from aimet_onnx import QuantizationSimModel

    batches = feeds(folder, model)
    simulation = QuantizationSimModel(model, dummy_input=batches[0])
    simulation.compute_encodings(batches)
    onnx.save(simulation.to_onnx_qdq(export_int32_bias=True, prequantize_constants=True), output)


def quark(folder, model, output):
    from quark.onnx import ModelQuantizer, QConfig

    config = QConfig.get_default_config("INT8_TRANSFORMER_DEFAULT" if reads_tokens(model) else "INT8_CNN_DEFAULT")
    config.global_quant_config.per_channel = not reads_tokens(model)  # its transformer preset crashes with it
    ModelQuantizer(config).quantize_model(model, output, reader(feeds(folder, model)))


PEERS = {"ort-minmax": ort_static, "ort-dynamic": ort_dynamic, "nncf": nncf, "aimet": aimet, "quark": quark}

if __name__ == "__main__":
    name, given = sys.argv[1], Path(sys.argv[2])
    PEERS[name](given, onnx.load(given / "model.onnx"), given / f"{name}.onnx")
