"""When a built-in pass joins a run whose recipe does not list it, and with which options."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qcore.pipeline.recipe import Recipe
    from qcore.pipeline.request import Request
    from qcore.quant.target import Target

Options = dict[str, Any] | None


def always(request: Request, recipe: Recipe, target: Target) -> Options:
    return {}


def by_quantizing(request: Request, recipe: Recipe, target: Target) -> Options:
    return {} if recipe.quantizes else None


def by_outputs(request: Request, recipe: Recipe, target: Target) -> Options:
    if not request.outputs:
        return None
    return {"values": request.outputs if isinstance(request.outputs, str) else tuple(request.outputs)}


def by_labels(request: Request, recipe: Recipe, target: Target) -> Options:
    return None if request.labels is None else {"request": request}


def by_input_shape(request: Request, recipe: Recipe, target: Target) -> Options:
    needs_sizes = target.whole_graph or "fix-shapes" in target.passes
    given = request.images and request.images.input_shape
    return {"input_shape": given} if needs_sizes and given else None
