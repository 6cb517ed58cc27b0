"""The hooks. Each takes no argument and returns a list of entries; none does any work."""

from __future__ import annotations

from collections.abc import Sequence

import pluggy

from qcore.plugin import entries

hookspec = pluggy.HookspecMarker("qcore")
hookimpl = pluggy.HookimplMarker("qcore")


@hookspec
def qcore_frontends() -> Sequence[entries.FrontendEntry]:
    """Ways to turn a file or object into a `Graph`."""
    return ()


@hookspec
def qcore_readers() -> Sequence[entries.ReaderEntry]:
    """Ways to turn a file or object into samples."""
    return ()


@hookspec
def qcore_formats() -> Sequence[entries.FormatEntry]:
    """Number formats that a recipe can name."""
    return ()


@hookspec
def qcore_metrics() -> Sequence[entries.MetricEntry]:
    """Ways to judge a quantized output against its float self."""
    return ()


@hookspec
def qcore_passes() -> Sequence[entries.PassEntry]:
    """Steps that a recipe or `--pass` can name."""
    return ()


@hookspec
def qcore_backends() -> Sequence[entries.BackendEntry]:
    """Runtimes to quantize for, each a table of rules and a writer."""
    return ()


@hookspec
def qcore_observers() -> Sequence[entries.ObserverEntry]:
    """Ways to choose a value's range from samples."""
    return ()


@hookspec
def qcore_operators() -> Sequence[entries.OperatorEntry]:
    """Torch kernels for operators, and which of their inputs are weights."""
    return ()


@hookspec
def qcore_advisers() -> Sequence[entries.AdviserEntry]:
    """What says which layers to blame, and what to try next, when a model misses a limit."""
    return ()


@hookspec
def qcore_recipes() -> Sequence[entries.RecipeEntry]:
    """Named recipes."""
    return ()


@hookspec
def qcore_commands() -> Sequence[entries.CommandEntry]:
    """Subcommands of `qcore`."""
    return ()


HOOKS: dict[str, type[entries.Entry]] = {
    "qcore_frontends": entries.FrontendEntry,
    "qcore_readers": entries.ReaderEntry,
    "qcore_formats": entries.FormatEntry,
    "qcore_metrics": entries.MetricEntry,
    "qcore_passes": entries.PassEntry,
    "qcore_backends": entries.BackendEntry,
    "qcore_observers": entries.ObserverEntry,
    "qcore_operators": entries.OperatorEntry,
    "qcore_advisers": entries.AdviserEntry,
    "qcore_recipes": entries.RecipeEntry,
    "qcore_commands": entries.CommandEntry,
}
