"""`qcore search`."""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import qcore
from qcore.arguments import add_job_arguments, add_labels_argument, job_settings


def _load_metric(reference: str, plan: qcore.FilePlan) -> Any:
    """The function, whose file is then one of the plan's inputs."""
    from qcore.data import load_function

    metric, where = load_function(reference), reference.rpartition(":")[0]
    plan.add_inputs([getattr(sys.modules.get(where), "__file__", None) or where])
    return metric


class Search:
    """Write the best mix of formats that meets a bound, and a recipe that gives the same bytes again.

    If no choice meets the bound, it writes nothing, says the best figure that it reached, and exits with 1. A model in
    which every layer is float counts as meeting a bound. The file gets a verdict on untouched samples, as in
    `quantize`, and `--json` adds `met`, `bound`, `figure`, `changed` (layer to format), `trials` and `recipe_file`.

    `--min-sqnr` holds for every output and its small-valued parts. `--max-drop` is in the metric's own units. With
    `--judge` and no other bound, each output must meet its metric's tolerance. In `--max-size`, MB is 10⁶ bytes and MiB
    2²⁰. The recipe needs integer weights, and 8-bit or float activations. Layers that its rules give a format are left
    alone, and any layer may stay as the recipe has it.

    `--formats` chooses among these, where the backend can express them:

    - `4-bit`, `8-bit`: such weights, with the recipe's activations.
    - `dynamic`: 8 bits, with ranges taken at run time. `dynamic-per-row` scales each row by its own peak.
    - `16-bit`: 8-bit weights and 16-bit activations. On a CPU this is slower than `weight-only`, so it serves NPUs.
    - `4-bit-weight-only`, `weight-only`, `16-bit-weight-only`: weights of 4, 8 or 16 bits, and float activations.
    - `4-bit-blocks`: for MatMul, 4-bit weights in blocks of 64, and float activations.
    - `float`.

    The 4-bit formats are no faster, so by default they serve only `--minimize size` and `--max-size`. They use the
    recipe's rounding: add `--pass gptq` to lose less. The search goes through these steps:

    1. The recipe runs without `step-back`. If time is the aim and that model meets the bound, it is the answer.
    2. One forward and one backward sweep over 32 samples estimate the noise that each quantizer, in each format, puts
       into the outputs. The backend's cost rules estimate time, so no choice depends on timing.
    3. If the recipe has `scale-channels`, that is extended to the noisy layers with dynamic ranges, which keep their
       kernels.
    4. Neighbours share scales, and a float layer among integer ones needs conversions. A minimum cut counts both, and
       gives the best choice for any price of noise. The choices run in order from the cheapest to the most accurate.
    5. A few of them are exported and measured, each chosen by how far the last one missed or cleared the bound.
    6. The winning recipe runs from the start, and its file is measured. If it fails, the search goes on.

    An SQNR is measured on up to 128 samples that step 2 did not use, and must clear the bound by two standard errors, 1
    dB at most. The limits are:

    - The result is the best by estimates. No choice depends on the times of your machine.
    - Choices can lie far apart, as when one layer holds most of the noise. The result then exceeds the bound.
    - Where the backend's runtime is not installed, the simulation stands in. The summary and `simulated` say so.
    - A weight that two layers share is counted once for each, and stored twice if they get different formats.
    """

    def configure(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("-o", "--output", metavar="OUT", required=True, help="the file or folder to write")
        parser.add_argument(
            "--save-recipe", metavar="FILE.toml", type=Path, help="default: OUT, ending in .recipe.toml"
        )
        group = parser.add_argument_group("the bound and the aim")
        group.add_argument("--min-sqnr", metavar="DB", type=float, help="the least SQNR of any output")
        group.add_argument("--metric", metavar="MODULE:FUNCTION", help="scores a model; higher is better")
        group.add_argument("--max-drop", metavar="X", type=float, help="how far below float the metric may fall")
        group.add_argument("--max-size", metavar="SIZE", help="find the most accurate file of at most this, as 91.7MB")
        group.add_argument("--minimize", choices=["time", "size"], default="time", help="default: time")
        group.add_argument(
            "--formats", metavar="NAME,…", help="those that layers may be moved to, such as 16-bit,float"
        )
        add_labels_argument(parser)
        add_job_arguments(parser, needs_data=True)

    def run(self, arguments: argparse.Namespace, registry: qcore.Registry) -> int:
        output, plan = Path(arguments.output).expanduser(), qcore.FilePlan(arguments.output, force=arguments.force)
        recipe = (arguments.save_recipe or output.parent / f"{output.stem}.recipe.toml").expanduser()
        if recipe.suffix.lower() != ".toml":
            raise qcore.InputError(f'the recipe "{recipe}" needs a name that ends in .toml')
        plan.add_output(recipe)

        from qcore_search import BoundNotMet, search, write_recipe

        try:
            with redirect_stdout(sys.stderr):  # what the user's own code prints is no part of the report
                result = search(
                    **job_settings(arguments),
                    labels=arguments.labels,
                    min_sqnr=arguments.min_sqnr,
                    metric=_load_metric(arguments.metric, plan) if arguments.metric else None,
                    max_drop=arguments.max_drop,
                    max_size=arguments.max_size,
                    minimize=arguments.minimize,
                    formats=arguments.formats,
                    ending=output.suffix,
                    plan=plan,
                    registry=registry,
                )
        except BoundNotMet as miss:
            if arguments.json:
                report = miss.result.report
                print(json.dumps({"files": [], **report["details"]["search"], **report}, indent=2))
            print(f"qcore: {miss}; nothing was written", file=sys.stderr)
            return 1
        # A model records its recipe's name, so with this one the recipe file gives the same bytes.
        result.recipe = replace(result.recipe, name=recipe.stem)
        export = result.export(arguments.output, plan=plan)
        write_recipe(result.recipe, recipe, force=arguments.force)
        found = export.report["details"]["search"]
        if arguments.json:
            print(json.dumps(found | export.report | {"recipe_file": str(recipe)}, indent=2))
        else:
            changes = ", ".join(f"{count} to {name}" for name, count in Counter(found["changed"].values()).items())
            print(export.summary(verbose=arguments.verbose))
            print(f"Layers changed: {changes or 'none'}. The recipe is {recipe}")
        return 1 if export.verdict == "failed" else 0
