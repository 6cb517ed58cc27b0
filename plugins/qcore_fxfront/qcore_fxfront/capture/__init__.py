"""Capturing a module, and checking that the graph computes what the module does."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qcore import Executor, Graph, InputError
from qcore_fxfront import failures, trees
from qcore_fxfront.capture import axes
from qcore_fxfront.capture.axes import Axis, Dynamic
from qcore_fxfront.capture.calls import Call
from qcore_fxfront.capture.examples import example_from, is_image_folder
from qcore_fxfront.capture.tracing import by_export, by_tracing, private_copy, run_traced

__all__ = ["Dynamic", "capture", "plain_torch", "private_copy"]

log = logging.getLogger(__name__)


def capture(module: nn.Module, example_inputs: Any, data: Any = None, dynamic: Dynamic = "auto") -> Graph:
    """The graph of a module from `private_copy`, whose tensors it takes."""
    with plain_torch():
        call = example_from(data, module) if example_inputs is None else Call.from_example(module, example_inputs)
        if example_inputs is None and dynamic == "auto" and is_image_folder(data):
            dynamic = "all"  # the example's size was a guess
        _check_example(module, call)
        try:
            return _checked_graph(module, call, dynamic, by_export, Call.run)
        except failures.UnsupportedError as error:
            refusal = error
        if example_inputs is None and dynamic != "none":  # tracing is likely to fix the batch
            call = axes.resized(call, axes.rebatched(module, call)[1], 1)
        try:
            graph = _checked_graph(module, call, dynamic, by_tracing, run_traced)
        except InputError as error:
            log.info("tracing fails too: %s", error)
            raise refusal from refusal.__cause__
        log.warning("torch.export cannot capture %s, so it was traced; its branches stay as on the example", graph.name)
        if not _agrees(graph, partial(Call.run, module=module), call):
            log.warning("%s has code of its own for tracing, whose outputs differ from its usual ones", graph.name)
        return graph


@contextmanager
def plain_torch() -> Iterator[None]:
    """Attention's fast path is one opaque operator. The caller's random numbers and autograd state are kept apart."""
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(were assigned during export|LeafSpec)")
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)


def _check_example(module: nn.Module, call: Call) -> None:
    name = type(module).__name__
    if not call.tensors:
        raise InputError(f"the example for {name} holds no tensor")
    for path, leaf in trees.leaves(call.arguments):
        if not isinstance(leaf, Tensor) and trees.tensors(getattr(leaf, "__dict__", None)):
            raise InputError(
                f'the input "{".".join(map(str, path))}" is a {type(leaf).__name__}, whose tensors would be frozen '
                "into the graph; pass them in tuples, lists, dicts or dataclasses"
            )
    try:
        result = call.run(module)
    except Exception as error:  # the user's code can raise anything
        place, cause = failures.raised_at(error), failures.summary(error)
        raise InputError(f"{name} fails on the example{place}, with {cause}") from error
    if not trees.tensors(result):
        raise InputError(f"{name} returns a {type(result).__name__} with no tensor in it; return tensors")
    for path, leaf in trees.leaves(result):
        if not isinstance(leaf, Tensor) and not trees.is_literal(leaf):
            log.warning('the output "%s" is a %s, and is left out', ".".join(map(str, path)), type(leaf).__name__)


def _checked_graph(
    module: nn.Module, given: Call, dynamic: Dynamic, trace: Callable[..., Graph], run: Callable[..., Any]
) -> Graph:
    """torch.export keeps an axis open even where its trace holds only for some sizes. Those axes are fixed here."""
    call, batch = (given, set()) if dynamic == "none" else axes.rebatched(module, given)
    offered, lead = axes.open_axes(call, batch, dynamic), (0, axes.batch_axis(module, given))
    reference = partial(run, module=module)
    while True:
        graph = trace(module, call, offered, lead)
        shapes = [kind.shape or () for kind in graph.inputs.values()]
        kept = {(index, axis) for index, axis in offered if not isinstance(shapes[index][axis], int)}
        if batch <= kept and not _agrees(graph, reference, call):
            raise InputError(
                f"the graph of {graph.name} does not compute what the module does on the example. A module that "
                "draws random numbers in eval mode, or keeps state between calls, must take those as inputs"
            )
        wrong = batch - kept or _disagreeing_axes(graph, reference, call, kept)
        if not wrong:
            return graph
        name = list(graph.inputs)[min(wrong)[0]]
        log.warning('%s depends on the size of axis %d of "%s", which is now fixed', graph.name, min(wrong)[1], name)
        if wrong & batch:
            call, wrong, batch = given, wrong | batch, set()
        offered -= wrong


def _disagreeing_axes(graph: Graph, reference: Callable[[Call], Any], call: Call, kept: set[Axis]) -> set[Axis]:
    """Open axes of one size along which the graph and the module part ways, if there are any."""
    for size, group in axes.by_size(call, kept).items():
        if not all(_agrees(graph, reference, axes.resized(call, group, other)) for other in axes.other_sizes(size)):
            return group
    return set()


def _agrees(graph: Graph, reference: Callable[[Call], Any], call: Call) -> bool:
    try:
        expected = trees.tensors(reference(call))
    except Exception:  # a size that the module refuses says nothing of the graph
        return True
    try:
        with torch.no_grad():
            found = list(Executor(graph).run(dict(zip(graph.inputs, call.tensors, strict=True))).values())
    except InputError as error:
        log.info("the captured graph fails: %s", error)
        return False
    return len(found) == len(expected) and all(map(_close, expected, found))


def _close(expected: Tensor, found: Tensor) -> bool:
    """Loosely: this looks for another function, not for rounding. `squeeze()` may drop a batch of 1."""
    if expected.squeeze().shape != found.squeeze().shape:
        return False
    tolerance = 0.1 if expected.dtype in (torch.float16, torch.bfloat16) else 0.003
    wanted, given = (tensor.double().flatten().nan_to_num(0, 0, 0) for tensor in (expected, found))
    if not expected.is_floating_point():  # near ties may go either way
        return bool((wanted != given).sum() <= 0.05 * len(wanted))
    return bool((wanted - given).norm() <= tolerance * wanted.norm() + 1e-6 * len(wanted) ** 0.5)
