"""Recipes, and the stages that take a job to its result."""

from qcore.pipeline.backend import Screening, WithSideFiles
from qcore.pipeline.passes import Placing, Repeatable, Revocable, Validating
from qcore.pipeline.recipe import load_recipe
from qcore.pipeline.request import Request

__all__ = ["Placing", "Repeatable", "Request", "Revocable", "Screening", "Validating", "WithSideFiles", "load_recipe"]
