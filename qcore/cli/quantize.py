"""`qcore quantize`."""

from __future__ import annotations

import argparse
import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from qcore.cli.arguments import add_job_arguments, job_settings
from qcore.plugin.registry import Registry


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _under_torchrun() -> bool:
    """Not WORLD_SIZE, which schedulers also set for commands that have nothing to do with each other."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def _is_same(first: Path, second: str) -> bool:
    return os.path.realpath(first.expanduser()) == os.path.realpath(Path(second).expanduser())


class Quantize:
    """Quantize a model, write it, and print a summary.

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
        add_job_arguments(parser)

    def _settings(self, arguments: argparse.Namespace, registry: Registry) -> dict[str, Any]:
        own = {"min_sqnr": arguments.min_sqnr, "distributed": _under_torchrun(), "registry": registry}
        return job_settings(arguments) | own

    def run(self, arguments: argparse.Namespace, registry: Registry) -> int:
        from qcore.accuracy.timing import time_export
        from qcore.pipeline import saved, stages
        from qcore.pipeline.backend import backend_for
        from qcore.pipeline.plan import FilePlan
        from qcore.pipeline.report import describe_gain, summarize

        if _under_torchrun():  # only the first process has a plan, and all must choose alike
            arguments.backend = arguments.backend or backend_for(arguments.output, registry)
            if os.environ.get("RANK", "0") != "0":
                stages.quantize(**self._settings(arguments, registry))
                return 0
        output, plan = arguments.output, FilePlan(arguments.output, force=arguments.force)
        if arguments.save and not (saved.is_run(arguments.model) and _is_same(arguments.save, arguments.model)):
            plan.add_output(arguments.save)
        with redirect_stdout(sys.stderr):  # what the user's own code prints is no part of the report
            result = stages.quantize(**self._settings(arguments, registry), plan=plan)
        if arguments.save:
            arguments.save.expanduser().parent.mkdir(parents=True, exist_ok=True)  # it may be the new output folder
            result.save(arguments.save, force=arguments.force)
        export = result.export(output, plan=plan)
        before = result.graph.size_to_compare(export.path)
        report = result.report | time_export(result, export) | {"notes": [*result.report["notes"], *export.notes]}
        if arguments.json:
            sizes = {"files": list(map(str, export.files)), "bytes_before": before, "bytes_after": export.size}
            print(json.dumps(sizes | {"left_out": export.left_out} | report, indent=2))
        else:
            part = f", without {' and '.join(export.left_out)}" if export.left_out else ""
            gain = describe_gain(before / export.size, "smaller", "larger")
            print(f"Wrote {output}{part}: {_size(before)} -> {_size(export.size)}, {gain}")
            if export.companions:
                extra = _size(sum(file.stat().st_size for file in export.companions))
                print(f"Beside it, and not deployed: {', '.join(file.name for file in export.companions)} ({extra})")
            print("\n".join(summarize(report)))
        return 0
