"""What a module does in training that its graph, captured in eval mode, does not hold."""

from __future__ import annotations

import copy
import inspect
import logging
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from qcore.errors import listing
from qcore_fxfront import failures, trees
from qcore_fxfront.capture import plain_torch, private_copy
from qcore_fxfront.capture.calls import Call
from qcore_fxfront.capture.stand_ins import DROPOUTS

log = logging.getLogger(__name__)

#: The graph has these as layers that follow `train()`, as it has Dropout.
_FOLLOWED = (nn.modules.batchnorm._BatchNorm, nn.RNNBase)


def set_aside_training_layers(module: nn.Module, call: Call) -> dict[str, nn.Module]:
    """The layers that act only in training, by path: stochastic depth, noise, a reversal of gradients.

    In the module each becomes an idle Dropout, which keeps its place in the graph.
    """
    inputs: dict[nn.Module, list[Tensor | None]] = defaultdict(list)

    def note_input(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_plain = len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].is_floating_point()
        inputs[layer].append(args[0].to("meta") if is_plain else None)

    leaves = {path: layer for path, layer in module.named_modules() if path and _is_stateless_leaf(layer)}
    hooks = [layer.register_forward_pre_hook(note_input, with_kwargs=True) for layer in leaves.values()]
    found = {}
    with plain_torch():
        call.failure(module)  # capture will report it
        for hook in hooks:
            hook.remove()
        for path, layer in leaves.items():
            examples = [example for example in inputs[layer] if example is not None]
            if examples and len(examples) == len(inputs[layer]) and _acts_only_in_training(layer, examples[0]):
                found[path] = copy.deepcopy(layer)
                layer.forward = partial(nn.functional.dropout, training=False)
    return found


def _is_stateless_leaf(layer: nn.Module) -> bool:
    return not list(layer.children()) and not list(layer.parameters()) and not list(layer.buffers())


def _acts_only_in_training(layer: nn.Module, example: Tensor) -> bool:
    x = torch.randn_like(example, device="cpu")
    try:
        idle, active = (_Run(copy.deepcopy(layer).train(mode), Call({"x": x}, 1, 1)) for mode in (False, True))
    except Exception:  # the user's code can raise anything
        return False
    passes_through = not idle.steps and isinstance(idle.result, Tensor) and torch.equal(idle.result, x)
    return passes_through and bool(active.steps or active.custom_gradients)


def warn_of_differences(module: nn.Module, call: Call) -> None:
    """Name each place where the module trains otherwise than its graph will."""
    name, module = type(module).__name__, private_copy(module)
    with plain_torch():
        try:
            idle = _Run(module, call)
            module.train()
            for layer in module.modules():
                if isinstance(layer, _FOLLOWED):
                    layer.training = False
            active = _Run(module, call)
        except Exception as error:  # the user's code can raise anything
            cause = f"in train() it fails on the example{failures.raised_at(error)}, with {failures.summary(error)}"
            log.warning("%s will train as it computes in eval mode; %s", name, cause)
            return
    steps = (active.steps - idle.steps) + (idle.steps - active.steps)
    places = [step.place for step in steps]
    if trees.describe(active.result, str) != trees.describe(idle.result, str):
        places.insert(0, f"other outputs{failures.defined_at(module.forward)}")
    if differences := listing(dict.fromkeys(places), 3):
        log.warning("%s will train as it computes in eval mode, but train() differs: %s", name, differences)
    if left_out := listing(dict.fromkeys(active.custom_gradients), 3):
        log.warning("%s will train with the gradients of its forward pass, and without %s", name, left_out)


class _Step(NamedTuple):
    place: str
    operator: Any
    settings: tuple[Any, ...]


class _Run:
    """One call with gradients and without Dropout: its result, its steps, and what has a backward pass of its own."""

    def __init__(self, module: nn.Module, call: Call) -> None:
        self.steps = Counter[_Step]()
        self.custom_gradients: list[str] = []
        self._paths = {id(layer): path or type(module).__name__ for path, layer in module.named_modules()}
        tensors = [x.detach().requires_grad_(x.is_floating_point()).clone() for x in call.tensors]
        with torch.enable_grad(), _Functions(self), _Operators(self):
            self.result = call.with_tensors(tensors).into(module)
        self.custom_gradients += _custom_functions(trees.tensors(self.result))
        for path, layer in module.named_modules():
            if layer._backward_hooks or layer._backward_pre_hooks:
                self.custom_gradients.append(f'the backward hook of "{path or type(module).__name__}"')

    def place(self) -> str:
        """The layer that is running, and the user's line."""
        frames, layers = list[tuple[str, int]](), list[str]()
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code is Call.into.__code__:
                break
            frames.insert(0, (frame.f_code.co_filename, line))
            if id(owner := frame.f_locals.get("self")) in self._paths:
                layers.append(self._paths[id(owner)])
        return f'"{layers[0]}"{failures.place(frames)}'


class _Functions(TorchFunctionMode):
    def __init__(self, run: _Run) -> None:
        self.run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DROPOUTS:
            return args[0]
        if func is Tensor.register_hook:
            self.run.custom_gradients.append(f"the gradient hook in {self.run.place()}")
        return func(*args, **kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, run: _Run) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func is not torch.ops.aten.clone.default:
            self.run.steps[_Step(self.run.place(), func, tuple(filter(trees.is_literal, args)))] += 1
        return func(*args, **kwargs or {})


def _custom_functions(results: list[Tensor]) -> Iterator[str]:
    """Each autograd.Function behind the results that is not torch's own."""
    pending: list[Any] = [tensor.grad_fn for tensor in results]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            function = getattr(node, "_forward_cls", None)
            if function and (place := failures.defined_at(function.backward)):
                yield f"{function.__name__}.backward{place}"
