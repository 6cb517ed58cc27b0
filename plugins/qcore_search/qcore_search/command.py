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
from qcore.arguments import add_job_arguments, job_settings


def _load_metric(reference: str, plan: qcore.FilePlan) -> Any:
    """The function, whose file is then one of the plan's inputs."""
    metric, where = qcore.load_function(reference), reference.rpartition(":")[0]
    plan.add_inputs([getattr(sys.modules.get(where), "__file__", None) or where])
    return metric


class Search:
    def configure(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("-o", "--output", metavar="OUT", required=True, help="the file or folder to write")
        parser.add_argument("--force", action="store_true", help="let side files replace others, even if OUT is new")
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
        add_job_arguments(parser, needs_data=True)

    def run(self, arguments: argparse.Namespace, registry: qcore.Registry) -> int:
        output, plan = Path(arguments.output).expanduser(), qcore.FilePlan(arguments.output, force=arguments.force)
        recipe = (arguments.save_recipe or output.parent / f"{output.stem}.recipe.toml").expanduser()
        if recipe.suffix.lower() != ".toml":
            raise qcore.InputError(f'the recipe "{recipe}" needs a name that ends in .toml')
        if arguments.save_recipe:
            plan.add_output(recipe)
        else:
            plan.add_side_files(output, [recipe])

        from qcore_search import BoundNotMet, search, write_recipe

        request = {
            name: getattr(arguments, name) for name in ("min_sqnr", "max_drop", "max_size", "minimize", "formats")
        }
        try:
            with redirect_stdout(sys.stderr):  # what the user's own code prints is no part of the report
                metric = _load_metric(arguments.metric, plan) if arguments.metric else None
                request |= {"metric": metric, "ending": output.suffix, "plan": plan}
                result = search(**job_settings(arguments), **request, registry=registry)
        except BoundNotMet as miss:
            if arguments.json:
                print(
                    json.dumps({"files": [], **miss.result.report["details"]["search"], **miss.result.report}, indent=2)
                )
            print(f"qcore: {miss}; nothing was written", file=sys.stderr)
            return 1
        # A model records its recipe's name, so with this one the recipe file gives the same bytes.
        result.recipe = replace(result.recipe, name=recipe.stem)
        export, found = result.export(arguments.output, plan=plan), result.report["details"]["search"]
        write_recipe(result.recipe, recipe)
        result.report["notes"] += export.notes
        result.report |= qcore.time_export(result, export)
        if arguments.json:
            files = {"files": list(map(str, export.files)), "recipe_file": str(recipe), "bytes_after": export.size}
            print(json.dumps(files | found | result.report, indent=2))
            return 0
        changes = ", ".join(f"{count} to {name}" for name, count in Counter(found["changed"].values()).items())
        print(f"Wrote {output} ({export.size / 1e6:,.2f} MB) and its recipe {recipe}")
        print(f"Layers changed: {changes or 'none'}")
        print(result)
        return 0
