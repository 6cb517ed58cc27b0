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
    plan = qcore.FilePlan()
    for file in filter(None, (arguments.output, arguments.csv)):
        plan.add_output(file)
    if arguments.dump:
        folder = arguments.dump.expanduser()
        plan.add_output(folder, folder=True)
        plan.add_side_files(folder / "index.json", [folder / "index.json", folder / "feed.npz"])
    return plan
