"""`qcore inspect`."""

from __future__ import annotations

import argparse
import html
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

import qcore
from qcore.arguments import add_job_arguments, job_settings
from qcore_targets.inspection.picture import draw

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>qcore inspect</title>
<body style="font: 15px sans-serif; margin: 2em">
<h1>{headline}</h1>
<pre style="white-space: pre-wrap">{details}</pre>
{picture}
</body>
</html>
"""


class Inspect:
    def configure(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("-o", "--output", metavar="REPORT.html", type=Path, help="also write it with a picture")
        add_job_arguments(parser)

    def run(self, arguments: argparse.Namespace, registry: qcore.Registry) -> int:
        from qcore_targets.inspection.survey import inspect

        plan = qcore.FilePlan(force=arguments.force)
        if arguments.output:
            plan.add_output(arguments.output)
        with redirect_stdout(sys.stderr):  # what the user's own code prints is no part of the report
            inspection = inspect(**job_settings(arguments), plan=plan, registry=registry)
        if arguments.output:
            headline, _, details = html.escape(str(inspection)).partition("\n")
            page = _PAGE.format(headline=headline, details=details, picture=draw(inspection.report))
            with plan.write(arguments.output) as scratch:
                scratch.write_text(page, encoding="utf-8")
        print(json.dumps(inspection.report, indent=2) if arguments.json else inspection)
        return 0
