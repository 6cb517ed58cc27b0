"""Recipes, and the stages that take a job to its result."""

from qcore.pipeline.backend import (
    Checking,
    KeepsParts,
    Locating,
    Runnable,
    Screening,
    Timeable,
    WithCompanions,
    WithSideFiles,
)
from qcore.pipeline.passes import Placing, Repeatable, Revocable, Validating
from qcore.pipeline.recipe import load_recipe
from qcore.pipeline.request import Request
from qcore.pipeline.runner import Findings, MissingRuntime, WrittenFile

__all__ = [
    "Checking",
    "Findings",
    "KeepsParts",
    "Locating",
    "MissingRuntime",
    "Placing",
    "Repeatable",
    "Request",
    "Revocable",
    "Runnable",
    "Screening",
    "Timeable",
    "Validating",
    "WithCompanions",
    "WithSideFiles",
    "WrittenFile",
    "load_recipe",
]
