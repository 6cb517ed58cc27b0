"""`qcore analyze`."""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

import qcore
from qcore.arguments import add_job_arguments, job_settings


class Analyze:
    """Quantize as `qcore quantize` would, and print a verdict, the flag to try next and the ten worst layers.

    It exits with 0 whatever the verdict. The report is one HTML file that works offline: click a title to sort, and a
    row or a point to see that layer. `--json` gives `verdict`, `outputs`, `notes`, and `layers`, worst first. `--csv`
    writes the same layers, with an apostrophe before text that a spreadsheet would run as a formula.

    There is a row for each layer with weights, and for each other operation that rounds, such as an integer Add. A
    value's rounding is charged to the operation that first quantizes it, and a layer's output is taken after its fused
    activation. Figures in dB are SQNR, so lower is worse; `null` means no error. The report's titles are in brackets:

    - `name`, `type` and `depth` (#), its place in running order.
    - `effect_db`, `weights_effect_db`, `activations_effect_db` (Effect): the outputs' SQNR if only this layer were
      quantized. Layers are ranked by it, and `share` is its part of the sum of all effects.
    - `sqnr_db` (So far) and `cosine`: its output against float, with the error of all layers before it.
    - `local_db`, `local_weights_db`, `local_activations_db` (Weights, Activations): the error that it adds to exact
      inputs, before bias correction.
    - `min`, `max` and `clipped`: the float range of its `value`, and the share beyond what the codes cover. The value
      is its output, or its input if only that is rounded.
    - `channel_spread` (Spread): the largest channel's peak over the median one's.
    - `saturation`, `intrinsic_dimension`, `width`, `observations`: as in a `Saturation`, on at most 1,024 features.
    - `mode`, `weights`, `activations`, `reason` (Format): its format in the final model, and why.
    - `stepped_back` and `remaining_effect_db` (rows in red): the format that the recipe took it from, and its effect
      now. Its other figures are those that it would have had.

    The verdict is about the final model, by the metrics that `quantize` uses. For an output with a task's metric, an
    effect is scaled so that its tolerance lies at the floor. It suggests `--keep-float` where that should gain 1 dB or
    more. Otherwise it suggests a stricter floor, unless `step-back` has missed this one.

    The figures come from the 32 samples that `quantize` checks its outputs on. They take four forward sweeps and one
    backward at any depth, and twice that with stepped-back layers. The effect is a first-order estimate from one random
    probe for each sample. Expect it to be off by 1 to 2 dB, and by more where an error is as large as its signal.

    `--dump` writes the first sample's values. index.json lists the model's `inputs`, and each layer's `name`, `file`
    and format. feed.npz holds the sample as `input0`, `input1` and so on. Each layer has an .npz with these arrays:

    - `float` and `simulated`: its output in the float model and in the quantized one.
    - `output_codes`, `output_scale`, `output_zero_point`: its output as integers. FP8 codes are their bits.
    - `input0_…` and `weight_…`: the same three for each quantized input, and `input0_peaks` for ranges per row.
    - `bias_codes` and `bias_scale`, or `bias`: its bias with any correction, as integers or in float.

    Feed `input0_codes` to the device's layer, and compare with `output_codes`. The simulation sums in float32, so a
    value on a rounding tie can be one step off.
    """

    def configure(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("-o", "--output", metavar="REPORT.html", type=Path, help="the report to write")
        parser.add_argument("--csv", metavar="FILE", type=Path, help="also write the table of layers")
        parser.add_argument("--dump", metavar="DIR", type=Path, help="also write each layer's values for one sample")
        parser.add_argument("--min-sqnr", metavar="DB", type=float, help="in place of the recipe's floor for outputs")
        add_job_arguments(parser, needs_data=True)

    def run(self, arguments: argparse.Namespace, registry: qcore.Registry) -> int:
        plan = _plan(arguments)

        from qcore_analyze import analyze

        with redirect_stdout(sys.stderr):  # what the user's own code prints is no part of the report
            analysis = analyze(**job_settings(arguments), min_sqnr=arguments.min_sqnr, plan=plan, registry=registry)
        analysis.force = arguments.force
        outputs = {
            analysis.write_html: arguments.output,
            analysis.write_csv: arguments.csv,
            analysis.dump: arguments.dump,
        }
        for write, path in outputs.items():
            if path:
                write(path)
        written = [str(path) for path in outputs.values() if path]
        if arguments.json:
            print(json.dumps({"files": written} | analysis.report, indent=2))
        else:
            print(analysis, *(f"Wrote {path}" for path in written), sep="\n")
        return 0


def _plan(arguments: argparse.Namespace) -> qcore.FilePlan:
    plan = qcore.FilePlan(force=arguments.force)
    for file in filter(None, (arguments.output, arguments.csv)):
        plan.add_output(file)
    if arguments.dump:
        folder = arguments.dump.expanduser()
        plan.add_output(folder, folder=True, side_files=[folder / "index.json", folder / "feed.npz"])
    return plan
