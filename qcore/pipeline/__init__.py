"""Recipes, and the stages that take a job to its result."""

from qcore.pipeline.recipe import load_recipe

__all__ = ["load_recipe"]
