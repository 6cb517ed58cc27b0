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
    """Vitis AI and FPGAs: per-tensor scales that are powers of two."""

    table = "dpu"


@dataclass(frozen=True)
class DescribedChip(QdqBackend):
    """A chip whose rules are in a TOML file: --backend FILE.toml."""

    #: The chip's table, which is given in place of the backend's name.
    file: str

    @cached_property
    def chip(self) -> Chip:
        return read_chip(Path(self.file).expanduser())
