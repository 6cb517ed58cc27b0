"""TensorRT: explicit Q/DQ, and the calibration cache of its older, implicit mode."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from pathlib import Path

import qcore
from qcore.onnx import write_onnx
from qcore_targets.backend import QdqBackend, with_float_model
from qcore_targets.baking import activation_grids, bake
from qcore_targets.writer import ChipWriter

#: TensorRT 11.0, as a cache's header would have it. It has no implicit quantization, and no flag for precision.
_STRONGLY_TYPED = 110000


class TensorRtWriter(ChipWriter):
    keeps_float16 = True


@dataclass(frozen=True)
class TensorRt(QdqBackend):
    """NVIDIA's TensorRT: symmetric int8 or FP8.

    The recipes are `int8` and `fp8`, with weights per channel; weights alone may be in 4-bit blocks. Where a Conv feeds
    a residual Add, only the skip connection is quantized. A float16 model stays float16.

    TensorRT 11 takes the Q/DQ file alone. `m.cache` and `m.float.onnx` are for implicit quantization in older releases.
    """

    #: Also write the calibration cache, and the float model that it is for.
    cache: bool = True
    #: The release of TensorRT that the cache names in its header, as it is written there. From 110000: no cache.
    cache_version: int = 8601

    writer = TensorRtWriter
    table = "tensorrt"

    def side_files(self, graph: qcore.Graph, path: Path) -> list[Path]:
        return super().side_files(graph, path) + (with_float_model(graph, path, ".cache") if self.cache else [])

    def write(self, graph: qcore.Graph, config: qcore.QuantConfig, path: Path, registry: qcore.Registry) -> list[str]:
        notes, grids = super().write(graph, config, path, registry), activation_grids(graph, config)
        if not self.cache or not grids:
            return notes
        if self.cache_version >= _STRONGLY_TYPED:
            return [*notes, "No calibration cache was written, as TensorRT 11 reads none."]
        if any(quantizer.spec.kind != "int" for quantizer in grids.values()):
            return [*notes, "No calibration cache was written, as it holds only int8 scales."]
        if name := next((name for name in grids if not name.isprintable()), None):
            return [*notes, f"No calibration cache was written, as the name {name!r} does not fit on a line."]
        # The format is that of ReadDynamicRange in ONNX Runtime's TensorRT provider: a float32's bits, in hexadecimal.
        lines = [f"TRT-{self.cache_version}-EntropyCalibration2"]
        lines += [f"{name}: {struct.pack('>f', quantizer.scale).hex()}" for name, quantizer in grids.items()]
        cache, model, *_ = with_float_model(graph, path, ".cache")
        cache.write_bytes("\n".join([*lines, ""]).encode())
        write_onnx(bake(graph, config, registry), model)
        return [
            *notes,
            f"TensorRT 11 takes {path.name} alone, with the types that it has; build it strongly typed in TensorRT 10.",
            f"Only TensorRT 10 and older have implicit quantization: for that, build {model.name} with {cache.name}.",
        ]
