"""The first step of a run: from what was asked for to one backend, one recipe and a list of passes."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qcore.errors import InputError, listing
from qcore.graph.graph import Graph
from qcore.pipeline import saved
from qcore.pipeline.backend import Backend, backend_entry, choose_backend, load_writer
from qcore.pipeline.loading import choose_frontend
from qcore.pipeline.migrations import is_retired
from qcore.pipeline.recipe import Recipe, find_recipe, load_default_recipe, load_recipe
from qcore.pipeline.request import PassChoice, Request
from qcore.pipeline.result import Result, load_result
from qcore.plugin import catalog, options
from qcore.plugin.entries import STAGES, PassEntry, RecipeEntry
from qcore.plugin.registry import Registry
from qcore.quant.rules import FLOAT, Rule
from qcore.quant.target import Target

#: By name, each pass's options, or None to leave it out.
Choices = dict[str, Mapping[str, Any] | None]
#: The stages whose passes can go on from a finished run.
_LATE_STAGES = ("tune", "finalize")


@dataclass(frozen=True)
class Resolved:
    """A request with every choice made."""

    registry: Registry
    #: As `NAME[:key=value,…]`.
    backend: str
    writer: Backend
    recipe: Recipe
    #: Those of the recipe's rules that no earlier run has checked against the graph.
    new_rules: tuple[Rule, ...]
    #: The passes of the stage "load", in order, with their options.
    load_passes: Mapping[str, Mapping[str, Any]]
    #: The other passes, in order.
    passes: list[str]
    #: The run that was given as the model.
    earlier: Result | None
    #: Whether that run's formats and scales are kept.
    continues: bool
    #: Sentences for the summary.
    notes: list[str]

    @property
    def needs_tracing(self) -> bool:
        """Whether the backend or a pass must see all that the model computes, and not only its layers."""
        rewrites = any(_stage_of(name, self.registry) == "transform" for name in self.passes)
        return rewrites or not self.writer.target.fixed_graph


def resolve(request: Request) -> Resolved:
    registry = (request.registry or Registry()).copy()
    source = load_result(request.model, registry=registry) if saved.is_run(request.model) else request.model
    earlier = source if isinstance(source, Result) else None
    output = request.plan.model if request.plan else None
    usual = earlier.backend if earlier else _usual_backend(request, output, registry)
    backend = choose_backend(output, os.fspath(request.backend or ""), usual, registry)
    writer = load_writer(backend, registry)
    target = writer.target

    inherited = earlier.recipe if earlier and request.recipe is None else None
    asked = _asked_passes(request.passes, registry)
    missing: list[str] = []
    if request.recipe is not None:
        recipe = load_recipe(request.recipe, registry)
    elif inherited:
        recipe = inherited
    else:
        recipe, missing = load_default_recipe(target.recipe or backend_entry(backend, registry).recipe, registry)
    retired = [name for name in recipe.passes if is_retired(name, registry)]
    for name in retired:
        recipe = recipe.with_pass(name, None)
    recipe = _with_request(_for_target(recipe, target, registry), request, asked, registry)

    implied = _implied_passes(request, recipe, target, registry, asked)
    at_load = [name for name in {**implied, **recipe.passes} if _stage_of(name, registry) == "load"]
    load_passes = {name: implied.get(name, {}) for name in _ordered(at_load, registry)}
    for name, settings in implied.items():
        if settings and name not in load_passes:  # a saved run or a written recipe must do the same again
            recipe = recipe.with_pass(name, settings)

    new_rules = recipe.rules[len(inherited.rules) :] if inherited else recipe.rules
    continues = earlier is not None and backend == earlier.backend and _only_adds_late_passes(request, asked, registry)
    if continues:
        names = list(asked)
    else:  # the steps back of an earlier run are decided afresh
        names = [name for name in dict.fromkeys([*recipe.passes, *implied, *target.passes]) if name not in load_passes]
        recipe = replace(recipe, rules=tuple(rule for rule in recipe.rules if not rule.automatic))
    _check_recipe(recipe, target)
    passes = _ordered(names, registry)
    notes = [_note_on_missing(missing)] if missing else []
    if retired and not earlier:  # a saved run's model has their changes already
        notes.append(f"The recipe ran without what was removed from qcore: {listing(retired)}.")
    return Resolved(registry, backend, writer, recipe, new_rules, load_passes, passes, earlier, continues, notes)


def _usual_backend(request: Request, output: str | os.PathLike[str] | None, registry: Registry) -> str:
    """The one that the recipe is made for, or else that of the model's frontend. Empty if neither names one."""
    recipe = find_recipe(request.recipe, registry) if isinstance(request.recipe, str) else None
    if recipe and recipe.backend:
        return recipe.backend
    if output is None or request.backend or isinstance(request.model, Graph) or saved.is_run(request.model):
        return ""
    frontend = choose_frontend(request.model, request.frontend, registry)
    return frontend.backend if frontend else ""


def request_for(recipe: Recipe, target: Target, registry: Registry) -> Request | None:
    """The arguments, with no model, that make a run's recipe from the installed one of its name. None if none do."""
    if not registry.find(RecipeEntry, recipe.name):
        return None
    rules = tuple(rule for rule in recipe.rules if not rule.automatic)
    try:
        named = _for_target(load_recipe(recipe.name, registry), target, registry)
        asked: Choices = {name: None for name in named.passes if name not in recipe.passes}
        asked |= {name: given for name, given in recipe.passes.items() if given != named.passes.get(name)}
        has_own_floor = (recipe.min_sqnr, recipe.by_task) != (named.min_sqnr, named.by_task)
        request = Request(
            None,
            recipe=recipe.name,
            passes=list(asked.items()),
            keep_float=[pattern for rule in rules[len(named.rules) :] for pattern in rule.name],
            min_sqnr=recipe.min_sqnr if has_own_floor else None,
            judge=[f"{glob}={metric}" for glob, metric in recipe.judge.items() if metric != named.judge.get(glob)],
        )
        remade = _with_request(named, request, asked, registry)
    except InputError:  # a saved run may name a pass that is not installed
        return None
    return request if remade.to_dict() == replace(recipe, rules=rules).to_dict() else None


def _note_on_missing(passes: list[str]) -> str:
    packages = catalog.offered(PassEntry.kind)
    wanted = " and ".join(dict.fromkeys(packages.get(name, f'the plugin with "{name}"') for name in passes))
    return f"For more accuracy, install {wanted}: the default recipe then runs {' and '.join(passes)} too."


def _asked_passes(passes: Iterable[PassChoice], registry: Registry) -> Choices:
    """An entry among them is registered."""
    asked: Choices = {}
    choices = passes.items() if isinstance(passes, Mapping) else passes or ()
    for choice in [passes] if isinstance(passes, str | PassEntry | type) else choices:
        named, settings = choice if isinstance(choice, tuple | list) and len(choice) == 2 else (choice, {})
        if not (isinstance(named, str | PassEntry) and isinstance(settings, Mapping | None)):
            raise InputError(f"a pass is a name, a PassEntry, or a pair of either and its options; not {choice!r}")
        if isinstance(named, PassEntry):
            registry.register(named, named.name)
            if registry.get(PassEntry, named.name) != named:
                raise InputError(f'a built-in pass is called "{named.name}" already; choose another name')
        name, written = (named.name, {}) if isinstance(named, PassEntry) else options.parse(named)
        if is_retired(name, registry):
            raise InputError(f'the pass "{name}" was removed from qcore; leave it out')
        registry.get(PassEntry, name)
        asked[name] = None if settings is None else {**(asked.get(name) or {}), **written, **settings}
    return asked


def _for_target(recipe: Recipe, target: Target, registry: Registry) -> Recipe:
    """Without what a target's files cannot hold."""
    if target.weight_only and not recipe.activations.pinned:
        recipe = replace(recipe, activations=FLOAT)
    if target.fixed_graph:
        kept = {name: given for name, given in recipe.passes.items() if not _changes_graph(name, registry)}
        recipe = replace(recipe, passes=kept)
    return recipe


def _changes_graph(name: str, registry: Registry) -> bool:
    entry = registry.find(PassEntry, name)
    return entry is not None and (entry.stage == "prepare" or entry.adds_operations)


def _stage_of(name: str, registry: Registry) -> str | None:
    """None for a pass that is not installed, which a saved run may still name."""
    entry = registry.find(PassEntry, name)
    return entry.stage if entry else None


def _with_request(recipe: Recipe, request: Request, asked: Choices, registry: Registry) -> Recipe:
    for name, settings in asked.items():
        recipe = recipe.with_pass(name, settings)
        if registry.get(PassEntry, name).holds_limits:
            recipe = replace(recipe, lossy=settings is None)
    if patterns := (request.keep_float,) if isinstance(request.keep_float, str) else tuple(request.keep_float):
        recipe = recipe.with_rules(Rule(patterns, weights=FLOAT, activations=FLOAT, reason="kept float on request"))
    if request.min_sqnr is not None:
        recipe = replace(recipe, min_sqnr=request.min_sqnr, by_task=False)
    return recipe.with_judge(request.judge)


def _check_recipe(recipe: Recipe, target: Target) -> None:
    if recipe.min_sqnr is not None and not math.isfinite(recipe.min_sqnr):
        raise InputError(f"the floor must be a finite number of dB, not {recipe.min_sqnr}")
    if not recipe.quantizes and (recipe.activations.quantize or target.integer_io):
        raise InputError(f'the recipe "{recipe.name}" keeps weights in float, so it cannot have integer activations')
    if recipe.weights.quantize:
        target.require(recipe.weights.spec(target.weights), "weights")
    if recipe.activations.quantize:
        target.require(recipe.activations.spec(target.activations), "activations")


def _implied_passes(
    request: Request, recipe: Recipe, target: Target, registry: Registry, asked: Choices
) -> dict[str, Mapping[str, Any]]:
    """The passes that this run needs whether or not its recipe lists them, with their options."""
    implied = {}
    for entry in registry.own_entries(PassEntry):
        settings = entry.implied(request, recipe, target) if entry.implied else None
        if settings is None:
            continue
        if asked.get(entry.name, {}) is None:
            raise InputError(f'the pass "{entry.name}" cannot be left out of a run with this recipe and these options')
        implied[entry.name] = settings
    return implied


def _only_adds_late_passes(request: Request, asked: Choices, registry: Registry) -> bool:
    new_aims = request.recipe is not None or request.min_sqnr is not None
    if new_aims or request.keep_float or request.outputs or request.judge:
        return False
    return all(given is not None and _stage_of(name, registry) in _LATE_STAGES for name, given in asked.items())


def _ordered(names: Sequence[str], registry: Registry) -> list[str]:
    """By stage, then by `after` and `before`, then as asked for."""
    waiting = sorted((registry.get(PassEntry, name) for name in names), key=lambda entry: STAGES.index(entry.stage))
    order = []
    while waiting:
        peers = [entry for entry in waiting if entry.stage == waiting[0].stage]
        free = [e for e in peers if not any(other.name in e.after or e.name in other.before for other in peers)]
        if not free:
            raise InputError(f"the passes {', '.join(entry.name for entry in peers)} each ask to run after another")
        order.append(free[0].name)
        waiting.remove(free[0])
    return order
