"""One peer quantizes a model:  python benchmarks/peers.py PEER MODEL CALIBRATION.npz OUTPUT

Each is set to 8 bits, with a scale for each channel of the weights, and imports no more than it needs.
"""

import sys

import numpy as np
import onnx

BATCH = 8


def feeds(data, size=BATCH):
    arrays = dict(np.load(data))
    starts = range(0, min(map(len, arrays.values())), size)
    return [{name: array[start : start + size] for name, array in arrays.items()} for start in starts]


def ort_static(model, data, output):
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    waiting = iter(feeds(data))

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(waiting, None)

    quantize_static(onnx.load(model), output, Reader(), per_channel=True, activation_type=QuantType.QUInt8)


def ort_dynamic(model, data, output):
    from onnxruntime.quantization import quantize_dynamic

    loaded = onnx.load(model)
    loaded.graph.ClearField("value_info")  # the shapes of Gemm weights would no longer fit once it transposes them
    quantize_dynamic(loaded, output, per_channel=True)


def nncf(model, data, output):
    import nncf

    loaded, samples = onnx.load(model), feeds(data, 1)
    has_attention = any(node.op_type in ("Softmax", "Attention") for node in loaded.graph.node)
    kind = nncf.ModelType.TRANSFORMER if has_attention else None
    settings = {"subset_size": len(samples), "preset": nncf.QuantizationPreset.MIXED, "model_type": kind}
    onnx.save(nncf.quantize(loaded, nncf.Dataset(samples), **settings), output)


def aimet(model, data, output):
    from aimet_onnx import QuantizationSimModel

    batches = feeds(data)
    simulation = QuantizationSimModel(onnx.load(model), dummy_input=batches[0])
    simulation.compute_encodings(batches)
    onnx.save(simulation.to_onnx_qdq(export_int32_bias=True, prequantize_constants=True), output)


def ai_edge(model, data, output):
    """Its model is a float .tflite file, which takes photos channels-last."""
    from ai_edge_quantizer import quantizer, recipe

    samples = [{name: array.transpose(0, 2, 3, 1) for name, array in feed.items()} for feed in feeds(data, 1)]
    tool = quantizer.Quantizer(model, recipe.static_wi8_ai8())
    tool.quantize(tool.calibrate({"serving_default": samples}, num_threads=1)).export_model(output)


PEERS = {
    "ort-static": ort_static,
    "ort-dynamic": ort_dynamic,
    "nncf": nncf,
    "aimet": aimet,
    "ai-edge-quantizer": ai_edge,
}

if __name__ == "__main__":
    PEERS[sys.argv[1]](*sys.argv[2:])
