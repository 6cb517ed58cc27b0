"""Recipes, and the stages that take a job to its result."""

from qcore.pipeline.backend import (
    Checking,
    KeepsParts,
    Locating,
    Reproducible,
    Runnable,
    Screening,
    Timeable,
    Variant,
    WithCard,
    WithCompanions,
    WithInputs,
    WithSideFiles,
    WithVariants,
    backend_entry,
    load_backend,
    open_runner,
)
from qcore.pipeline.checkpoints import digest_of, graph_parts
from qcore.pipeline.forecast import Effort, Estimating, ModelSize
from qcore.pipeline.opening import with_outputs
from qcore.pipeline.passes import Placing, Repeatable, Revocable, Validating
from qcore.pipeline.recipe import load_recipe
from qcore.pipeline.request import Request
from qcore.pipeline.resolving import request_for
from qcore.pipeline.result import Export
from qcore.pipeline.runner import Findings, MissingRuntime, WrittenFile, stopwatch
from qcore.pipeline.stages import restart
from qcore.pipeline.verdict import Advice, Adviser, Verdict
from qcore.plugin.entries import AdviserEntry
from qcore.plugin.options import parse as parse_options

__all__ = [
    "Advice",
    "Adviser",
    "AdviserEntry",
    "Checking",
    "Effort",
    "Estimating",
    "Export",
    "Findings",
    "KeepsParts",
    "Locating",
    "MissingRuntime",
    "ModelSize",
    "Placing",
    "Repeatable",
    "Reproducible",
    "Request",
    "Revocable",
    "Runnable",
    "Screening",
    "Timeable",
    "Validating",
    "Variant",
    "Verdict",
    "WithCard",
    "WithCompanions",
    "WithInputs",
    "WithSideFiles",
    "WithVariants",
    "WrittenFile",
    "backend_entry",
    "digest_of",
    "graph_parts",
    "load_backend",
    "load_recipe",
    "open_runner",
    "parse_options",
    "request_for",
    "restart",
    "stopwatch",
    "with_outputs",
]
