"""`qcore quantize`."""

from __future__ import annotations

import argparse
import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from qcore.cli.arguments import add_job_arguments, add_labels_argument, job_settings, labels_setting
from qcore.errors import InputError
from qcore.plugin.registry import Registry


def _under_torchrun() -> bool:
    """Not WORLD_SIZE, which schedulers also set for commands that have nothing to do with each other."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def _is_same(first: Path, second: str) -> bool:
    return os.path.realpath(first.expanduser()) == os.path.realpath(Path(second).expanduser())


class Quantize:
    """Quantize a model, write it, run the file in its runtime, and print a verdict. "Failed" exits with 1.

    A file departs from its simulation, and fails, if an output is below 30 dB and has 10 dB more noise than simulated;
    6 dB, if it also misses its limit. Where an output is chosen by ArgMax, NMS or the like, the values that decide
    it are taken from a second file that also gives them. Beside the recipe, layers, notes and warnings, `--json` has:

    - `verdict`: "passed", "lossy" or "failed"; null with no samples. `reasons` says why it is no pass, `blamed` names
      layers with their share of the noise, and `remedies` what to try.
    - `measured_on`: "file" or "simulation". `runtime` ran the file, perhaps as a `stand_in`; or `not_run` says why not.
    - `measured_samples` of all the `samples`; whether they were `untouched`; and whether they are `too_few` to tell.
    - `labels`, with `--labels`: the `float` and `quantized` figures on all photos, and on the `untouched` ones.
    - `outputs`, `files`, `bytes_before` and `bytes_after`; and `float_ms`, `quantized_ms` and `speedup`.
    - `variants`, for a folder of GGUF files: all this for each. The other keys are those of the worst verdict.

    A run that `--save` kept is accepted as MODEL:

    - Alone it is exported again, even where its passes are not installed. With `--data` it is measured again.
    - With `--data` and a `--pass` of the stage `tune` or `finalize`, it is tuned further.
    - With `--recipe`, `--backend` or a pass of an earlier stage, it starts over from its float graph.

    A saved run is a zip of run.json, graph.onnx and raw tensors, with no pickle. Its format version is 3, and earlier
    ones open too. A damaged file, or one of a newer format, is refused. Custom-op libraries are not recorded, so that
    opening a run never loads code.
    """

    def configure(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("-o", "--output", metavar="OUT", required=True, help="the file or folder to write")
        parser.add_argument("--save", metavar="RUN", type=Path, help="also keep the run, to export or tune it later")
        parser.add_argument("--min-sqnr", metavar="DB", type=float, help="in place of the recipe's floor for outputs")
        add_labels_argument(parser)
        add_job_arguments(parser)

    def _settings(self, arguments: argparse.Namespace, registry: Registry) -> dict[str, Any]:
        own = {"min_sqnr": arguments.min_sqnr, "distributed": _under_torchrun(), "registry": registry}
        return job_settings(arguments) | labels_setting(arguments) | own

    def run(self, arguments: argparse.Namespace, registry: Registry) -> int:
        from qcore.pipeline import saved, stages
        from qcore.pipeline.plan import FilePlan
        from qcore.pipeline.request import Request
        from qcore.pipeline.resolving import resolve
        from qcore.pipeline.result import ONE_FILE_IN_A_RUN

        output, plan = arguments.output, FilePlan(arguments.output, force=arguments.force)
        if _under_torchrun():  # only the first process runs with the plan, and all must choose alike
            settings = self._settings(arguments, registry) | {"plan": plan}
            arguments.backend = resolve(Request.of(settings.pop("model"), settings.pop("data"), settings)).backend
            if os.environ.get("RANK", "0") != "0":
                stages.quantize(**self._settings(arguments, registry))
                return 0
        if arguments.save and stages.variants_of(arguments.backend, registry):
            raise InputError(ONE_FILE_IN_A_RUN)
        if arguments.save and not (saved.is_run(arguments.model) and _is_same(arguments.save, arguments.model)):
            plan.add_output(arguments.save)
        with redirect_stdout(sys.stderr):  # what the user's own code prints is no part of the report
            result = stages.quantize(**self._settings(arguments, registry), plan=plan)
        if arguments.save:
            arguments.save.expanduser().parent.mkdir(parents=True, exist_ok=True)  # it may be the new output folder
            result.save(arguments.save, force=arguments.force)
        export = result.export(output, plan=plan)
        print(json.dumps(export.report, indent=2) if arguments.json else export.summary(verbose=arguments.verbose))
        return 1 if export.verdict == "failed" else 0
