"""`qcore verify`."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from qcore.cli.arguments import (
    OTHER_MODELS,
    add_data_arguments,
    add_judge_argument,
    add_outputs_argument,
    data_settings,
)
from qcore.cli.quantize import _size
from qcore.errors import InputError, listing
from qcore.plugin.registry import Registry

_MODES = {
    "integer": "on integer kernels",
    "fallback": "fell back to float kernels",
    "weight-only": "weight-only",
    "float": "not quantized",
}


class Verify:
    def configure(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("model", metavar="MODEL", help=f"the float model: an ONNX file, or {OTHER_MODELS}")
        parser.add_argument("--frontend", metavar="NAME[:key=value,…]", help="default: the one that is surest of MODEL")
        parser.add_argument("quantized", metavar="QUANTIZED", help="what any quantizer made of it")
        parser.add_argument(
            "--min-sqnr", metavar="DB", type=float, help="exit 1 below this; default: by each metric, or 10"
        )
        add_outputs_argument(parser)
        add_judge_argument(parser)
        parser.add_argument(
            "--backend", metavar="NAME[:key=value,…]", help="also run this backend's own checks; default: by the ending"
        )
        parser.add_argument(
            "--custom-ops",
            metavar="LIBRARY",
            type=Path,
            action="append",
            default=[],
            help="an ONNX Runtime custom-op library",
        )
        parser.add_argument(
            "--dumps", metavar="DIR", type=Path, help="a device's tensors for the first sample, to check layer by layer"
        )
        parser.add_argument("--json", action="store_true", help="print the report as JSON")
        add_data_arguments(parser, required=True)

    def run(self, arguments: argparse.Namespace, registry: Registry) -> int:
        if math.isnan(arguments.min_sqnr or 0):
            raise InputError('--min-sqnr takes a number, not "nan"')

        from qcore.builtin.verify.report import verify

        plain = ("min_sqnr", "outputs", "judge", "backend", "frontend", "custom_ops", "dumps")
        settings = {name: getattr(arguments, name) for name in plain} | data_settings(arguments)
        with redirect_stdout(sys.stderr):  # what the user's own code prints is no part of the report
            report = verify(arguments.model, arguments.quantized, arguments.data, registry=registry, **settings)
        print(json.dumps(report, indent=2) if arguments.json else "\n".join(_summarize(report)))
        return 0 if report["passed"] else 1


def _summarize(report: Mapping[str, Any]) -> Iterator[str]:
    from qcore.builtin.verify.dumps import describe_dumps
    from qcore.pipeline.report import describe_gain, describe_outputs, describe_speed

    yield from describe_outputs(report["outputs"])
    before, after = report["bytes_before"], report["bytes_after"]
    yield f"Size: {_size(before)} -> {_size(after)}, " + describe_gain(before / after, "smaller", "larger")
    if "layers" in report:
        yield describe_speed(report)
        yield from _kernels(report)
    if "dumps" in report:
        yield from describe_dumps(report["dumps"])
    yield from report["notes"]
    yield from (f"Warning: {warning}" for warning in report["warnings"])
    yield from (f"Failed: {failure}" for failure in report["failures"])
    if report["passed"]:
        yield f"Passed on {report['samples']} samples in {report['runtime']}"


def _kernels(report: Mapping[str, Any]) -> Iterator[str]:
    counts = [f"{count} {_MODES[mode]}" for mode, count in report["kernels"].items() if count]
    yield "Layers: " + (", ".join(counts) or "none with weights")
    groups = defaultdict(list)
    for layer in report["layers"]:
        if layer["mode"] != "integer":
            groups[layer["mode"], layer["reason"]].append(layer["name"])
    for (mode, reason), names in groups.items():
        yield f"  {_MODES[mode]}: {listing(names, 3)}" + (f" ({reason})" if reason else "")
    exactness = report["exactness"]
    if "skipped" in exactness:
        yield f"Layers were not compared with exact arithmetic: {exactness['skipped']}"
    elif exactness["checked"] and not exactness["first_mismatch"]:
        yield "Each layer is within one step of exact arithmetic"
