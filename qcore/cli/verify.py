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
    add_labels_argument,
    add_outputs_argument,
    data_settings,
    labels_setting,
)
from qcore.errors import InputError, listing
from qcore.plugin.registry import Registry

_MODES = {
    "integer": "on integer kernels",
    "fallback": "fell back to float kernels",
    "weight-only": "weight-only",
    "float": "not quantized",
}


class Verify:
    """Report the accuracy and size of a quantized file or folder and, for any tool's ONNX file, its speed and kernels.

    It exits with 1 if an output is below its floor or a backend's rule is broken, and with 2 if the input is wrong.
    Warnings do not change the status. It looks for broken files, so it allows 4 to 10 times each metric's tolerance,
    and an SQNR of 10 dB.

    **Outputs.** Every float output gets its SQNR. So do slices far smaller than the rest, such as scores beside boxes,
    and the floor applies to them too. Top-1 agreement is given for an output of `[batch, classes]`, or of more axes if
    its name has `logit`; but not if the name has `embed`, `hidden`, `pool`, `feat` or `box`. An integer or boolean
    output gets the share that is equal, to which no floor applies.

    If the file takes or gives codes where the original has floats, its metadata must have `qcore.input.NAME` or
    `qcore.output.NAME`, with the value `scale=…,zero_point=…`.

    **Speed.** Both models run in turn on one thread, at batch 1 where the model allows it, for about 1.5 seconds and at
    least five times. The speed-up is the median of the ratios of those pairs. Below 0.95, a warning gives the likeliest
    reason.

    **Kernels.** A layer is an operation that multiplies by a constant weight, inside If, Loop and Scan too. Embedding
    tables are not counted. Its mode is read from the graph that the installed ONNX Runtime makes when it optimizes the
    file:

    - `integer`: it runs on an integer kernel.
    - `fallback`: its weight and input are quantized, yet it runs in float and pays for the conversions. The likely
      reason is given.
    - `weight-only`: only its weight is stored as codes.
    - `float`: its weight is not quantized.

    **Wrong numbers without an error.** Three faults are found by reading the file, and so on any CPU:

    - Two neighbouring int8 weights sum past ±128. That saturates on x86 CPUs without VNNI, so the file may be right on
      your machine and wrong on your user's. Depthwise layers are safe.
    - A bias's scale is not input scale × weight scale. The integer kernel ignores the stored scale.
    - A weight has scales along its input axis. If the weight is square, the kernel applies them along the outputs.

    Any other is found by running the first sample. The optimized runtime shows the codes of every quantized activation,
    and each is computed again exactly from the runtime's own codes upstream. A right kernel is within one step, as ties
    may round either way. A warning names the first layer that is not.

    - A float output's step is 1/127 of its largest value.
    - Layers with no quantizer between them, such as the three before an attention, are named together.
    - Layers inside If, Loop and Scan are not compared, nor is a file with FP8 or 4-bit activations.
    - Showing the codes can change what the optimizer fuses, so a fault of one particular fusion can go unseen.

    **A device's tensors.** `--dumps` takes a folder of the first sample's tensors, for a Q/DQ ONNX file. Each is an
    .npy, .raw or .bin file named after its value or its operation; punctuation in the name is ignored. It holds floats
    or codes, and may be channels-last. Each layer is computed from the device's own earlier tensors, and the command
    fails at the first that is more than a step off. Errors add up over layers that were not dumped, so dump them all.
    """

    def configure(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("model", metavar="MODEL", help=f"the float model: an ONNX file, or {OTHER_MODELS}")
        parser.add_argument("--frontend", metavar="NAME[:key=value,…]", help="default: the one that is surest of MODEL")
        parser.add_argument("quantized", metavar="QUANTIZED", help="what any quantizer made of it")
        parser.add_argument(
            "--min-sqnr", metavar="DB", type=float, help="exit 1 below this; default: by each metric, or 10"
        )
        add_outputs_argument(parser)
        add_judge_argument(parser)
        add_labels_argument(parser)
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
        if not math.isfinite(arguments.min_sqnr or 0):
            raise InputError(f'--min-sqnr takes a number, not "{arguments.min_sqnr}"')

        from qcore.builtin.verify.report import verify

        plain = ("min_sqnr", "outputs", "judge", "backend", "frontend", "custom_ops", "dumps")
        settings = {name: getattr(arguments, name) for name in plain}
        settings |= data_settings(arguments) | labels_setting(arguments)
        with redirect_stdout(sys.stderr):  # what the user's own code prints is no part of the report
            report = verify(arguments.model, arguments.quantized, arguments.data, registry=registry, **settings)
        print(json.dumps(report, indent=2) if arguments.json else "\n".join(_summarize(report, arguments)))
        return 0 if report["passed"] else 1


def _summarize(report: Mapping[str, Any], arguments: argparse.Namespace) -> Iterator[str]:
    from qcore.builtin.verify.dumps import describe_dumps
    from qcore.pipeline.summary import (
        describe_outputs,
        describe_reasons,
        describe_sizes,
        describe_speed,
        describe_too_few,
    )

    noun = "sample" if report["samples"] == 1 else "samples"
    where = f" on {report['samples']} {noun} in {report['runtime']}" if report["measured_on"] else ""
    doubt = f" {describe_too_few(report['samples'])}" if report["too_few"] else ""
    yield f"{report['verdict'].capitalize()}{where}.{doubt}"
    yield from describe_reasons(report["failures"], most=len(report["failures"]))
    yield from describe_outputs(report["outputs"], verbose=arguments.verbose)
    if report["outputs"] and arguments.min_sqnr is None:
        yield "verify looks for broken files, so its default limits are wider than those of quantize."
    if "labels" in report:
        yield f"Labels: {report['labels']['text']}"
    yield f"Size: {describe_sizes(report)}"
    if "layers" in report:
        yield describe_speed(report)
        yield from _kernels(report)
    if "dumps" in report:
        yield from describe_dumps(report["dumps"])
    yield from report["notes"]
    yield from (f"Warning: {warning}" for warning in report["warnings"])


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
