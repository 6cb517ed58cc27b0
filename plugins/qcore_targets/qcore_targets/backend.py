"""What all backends that write Q/DQ files share, and the backends that need nothing but a table."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import qcore
from qcore.onnx import QdqReader, onnx_side_files, with_fixed_shapes, write_onnx
from qcore.pipeline import Findings, WrittenFile
from qcore_targets.checker import check_file
from qcore_targets.chip import Chip
from qcore_targets.inspection.partitions import describe_file
from qcore_targets.positions import write_positions
from qcore_targets.running import StandIn
from qcore_targets.table import built_in, read_chip
from qcore_targets.target import ChipTarget
from qcore_targets.writer import ChipWriter


def with_float_model(graph: qcore.Graph, path: Path, ending: str) -> list[Path]:
    """The paths of a vendor's table of scales, and of the float model that it is for."""
    model = path.with_name(f"{path.stem}.float.onnx")
    return [path.with_name(path.stem + ending), model, *onnx_side_files(graph, model)]


class QdqBackend:
    """A subclass gives the table, and may add side files and a real runtime."""

    companions: ClassVar[tuple[str, ...]] = (
        "*.float.onnx",
        "*.float.onnx.data",
        "*.cache",
        "*.encodings",
        "*.fix.json",
    )
    #: The name of its table in `chips`.
    table: ClassVar[str]
    writer: ClassVar[type[ChipWriter]] = ChipWriter

    @property
    def chip(self) -> Chip:
        return built_in(self.table)

    @property
    def target(self) -> ChipTarget:
        return ChipTarget.of(self.chip)

    def side_files(self, graph: qcore.Graph, path: Path) -> list[Path]:
        positions = [path.with_name(f"{path.stem}.fix.json")] if self.chip.shifts else []
        return [*onnx_side_files(graph, path), *positions]

    def write(self, graph: qcore.Graph, config: qcore.QuantConfig, path: Path, registry: qcore.Registry) -> list[str]:
        writer = self.writer(with_fixed_shapes(graph, only_chosen=True), config, self.target, registry)
        file = writer.lower()
        write_onnx(file, path)
        # The config may have been edited, or placed for another backend.
        broken = check_file(self.chip, file).broken_rules
        notes = [*writer.notes, *(f"The file breaks a rule: {rule}." for rule in broken)]
        return notes + (write_positions(file, path) if self.chip.shifts and config.quantizers() else [])

    def check(self, file: WrittenFile) -> Findings:
        reader = QdqReader(file.path)
        lifted = reader.lift()
        return check_file(self.chip, reader.graph) + describe_file(lifted.graph, lifted.config, self.target)

    def open(self, file: WrittenFile) -> qcore.Runner:
        return StandIn(file, self.chip.name)


@dataclass(frozen=True)
class Dpu(QdqBackend):
    """Vitis AI and FPGAs: per-tensor scales that are powers of two.

    Beside the Q/DQ file in symmetric int8 it writes `m.fix.json`, with `[bits, position]` for each node's inputs and
    outputs. Scales are coarsened until every shift is within the limits of the DPUCZDX8G; for another DPU, extend the
    table. Models with ReLU6 need `--pass equalize:relu6=skip`, and LeakyRelu's slope must be 26/256.

    Conv, Gemm, Add, Relu, ReLU6, MaxPool, Concat and a 4×4 average are tested bit for bit against integer arithmetic.
    The simulation is exact for sums up to 2²⁴, but a chip may approximate averages and HardSigmoid. That nearest
    Resize, Slice and Split run on the DPU has not been confirmed with its compiler.
    """

    table = "dpu"


@dataclass(frozen=True)
class DescribedChip(QdqBackend):
    """A chip whose rules are in a TOML file: --backend FILE.toml.

    [The manual](../targets.md#describing-a-chip) has an example. The file has these keys and sections:

    - `name`: the chip's name in messages. By default it is the file's.
    - `extends`: a built-in table to start from. Each key of a section replaces that key alone.
    - `bias`: `int32`, `int8` or `float`.
    - `max_opset`: the newest opset that the chip's compiler reads.
    - `conversion_cost`: the time of one conversion between integers and floats, in multiply-adds. The higher it is, the
      fewer layers are stepped back.
    - `[weights]`, `[activations]`: the [keys of a format](recipes.md#recipe-files) from `bits` to `granularity`, and
      `rounding`. A list gives the values allowed, of which the first is the default. Without any it is symmetric int8
      per tensor. Symmetric, per-tensor and power-of-two formats are always allowed.
    - `[weight_only]`: the same keys, for the weights of float kernels. Without it those stay float.
    - `[fusions]`: for each operator, the activations that it applies before its output is rounded.
    - `[limits]`: `[least, greatest]`, or the words allowed, for ONNX attributes and constant inputs. Layers also have
      `channels`, and convolutions `dimensions` and `grouping` (`none`, `depthwise`, `grouped`). A Conv's
      `excess_padding` is what lies beyond (kernel - 1) × dilation.
    - `[grids]`: an output's fixed scale, as in `Tanh = { bits = 8, scale = 0.0078125, zero_point = 0 }`.
    - `[shifts]`: bounds on the differences of power-of-two positions. They are `cut` (input + weight - output), `bias`
      (input + weight - bias), and for an Add `read` (finest - coarsest input) and `write` (coarsest input - output).
      `m.fix.json` is then written.
    - `[blocks]`: for a runtime that takes only whole blocks of weights, their `sizes`, and whether they must be `even`
      or lie along the `last_axes`. A weight that does not fit gets other blocks, a scale for each channel, or stays
      float.

    `[operators]` has these keys:

    - `layers`: operators with a weight and an integer kernel.
    - `float_output`: layers that can give floats.
    - `per_tensor`: layers whose weight has one scale.
    - `residual`: layers that add a skip connection before rounding.
    - `requantizing`: other operators with a scale for each input and output.
    - `same_inputs`: those of them whose inputs share one scale.
    - `same_grid`: operators with one scale for all inputs and outputs.
    - `refused`: operators that `verify` reports in a file.
    - `whole_graph`: true for an NPU. Every supported operator is quantized, not only those between layers, and the
      default recipe is [that for NPUs](../npus.md#the-default-recipe).
    - `inputs_only`: true if each layer quantizes its own input, and other readers get floats.
    - `control_flow`: true if integer kernels run inside If, Loop and Scan.
    """

    #: The chip's table, which is given in place of the backend's name.
    file: str

    @cached_property
    def chip(self) -> Chip:
        return read_chip(Path(self.file).expanduser())
