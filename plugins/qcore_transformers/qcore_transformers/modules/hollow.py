"""A module that holds no weights. Whenever its code wants one, or multiplies by one, it asks whoever is running it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qcore.graph import reads_only_metadata
from qcore_transformers.modules import experts

_DEVICE = Tensor.device.__get__


class Runner:
    """What a hollow module asks. As it stands, it computes with the weights that `value` gives."""

    def value(self, name: str) -> Tensor:
        """A parameter, as the module would hold it."""
        raise NotImplementedError

    def product(self, use: Use, operands: Sequence[Tensor], compute: Callable[[], Tensor]) -> Tensor:
        """The result of a multiplication by a parameter, or of a look-up in it."""
        return compute()

    def part(self, name: str, hidden: Any, others: list[Any], forward: Callable[[Any], Any]) -> Any:
        """What a block, or a child of one, returns. `forward` runs it on a hidden state in place of `hidden`."""
        return forward(hidden)


class Use:
    """How the code uses a parameter as a matrix."""

    def __init__(self, kind: str, weight: Slot, bias: Any = None, *, inputs_first: bool = False) -> None:
        #: The operator that does the same.
        self.kind = kind
        self.weight, self.bias = weight.parameter, bias.parameter if isinstance(bias, Slot) else None
        #: Whether the parameter is [inputs, outputs], unlike that of `nn.Linear`.
        self.inputs_first = inputs_first

    @property
    def layer(self) -> str:
        return self.weight.removesuffix(".weight")


class Slot(Tensor):
    """Stands in a module in place of a parameter."""

    parameter: str
    owner: Hollow

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None
    ) -> Any:
        keywords = keywords or {}
        if function == _DEVICE:
            return arguments[0].owner.device
        if reads_only_metadata(function):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **keywords)

        def compute() -> Any:
            given, named = tree_map_only(Slot, Slot.fill, (arguments, keywords))
            return function(*given, **named)

        match arguments:
            case (x, Slot() as weight) | (x, Slot() as weight, None) if _is_plain(function, x, weight, keywords):
                return weight.owner.runner.product(Use("MatMul", weight), [x], compute)
            case (x, Slot() as weight, Slot() as bias) if _is_plain(function, x, weight, keywords):
                return weight.owner.runner.product(Use("MatMul", weight, bias), [x], compute)
            case (Slot() as bias, x, Slot() as weight) if function is torch.addmm and not keywords:
                return weight.owner.runner.product(Use("MatMul", weight, bias, inputs_first=True), [x], compute)
            case (ids, Slot() as table, *_) if function is nn.functional.embedding and not keywords.get("max_norm"):
                return table.owner.runner.product(Use("Gather", table), [ids], compute)
        return compute()

    def fill(self) -> Tensor:
        return self.owner.runner.value(self.parameter)

    def routed(self, x: Tensor, chosen: Tensor, shares: Tensor, *, inputs_first: bool) -> Tensor:
        """The products of each token with the matrices of its experts."""

        def compute() -> Tensor:
            stack = self.fill()
            return experts.multiply(x, lambda expert: stack[expert].T if inputs_first else stack[expert], chosen)

        use = Use(experts.KIND, self, inputs_first=inputs_first)
        return self.owner.runner.product(use, [x, chosen, shares], compute)


def _is_plain(function: Any, x: Any, weight: Slot, keywords: Mapping[str, Any]) -> bool:
    return function is nn.functional.linear and weight.ndim == 2 and not isinstance(x, Slot) and not keywords


class Hollow:
    """Takes a module that was built on the meta device, and makes it run."""

    def __init__(self, module: Any) -> None:
        self.module, self.device, self.runner = module.eval(), torch.device("cpu"), Runner()
        #: The shape of each parameter and stored buffer.
        self.shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
        #: Each module that is one of a list, and not inside another such.
        self.blocks = list(_listed(module, ""))
        self._compute_buffers()
        for name, tensor in module.state_dict().items():
            slot = torch.empty((), dtype=tensor.dtype).expand(tensor.shape).as_subclass(Slot)
            slot.parameter, slot.owner = name, self
            path, _, own = name.rpartition(".")
            holder = module.get_submodule(path)
            (holder._parameters if own in holder._parameters else holder._buffers)[own] = slot
        for block in self.blocks:
            children = [f"{block}.{name}" for name, _ in module.get_submodule(block).named_children()]
            for name in (block, *children):
                part = module.get_submodule(name)
                part.forward = partial(self._enter, name, part.forward)

    def _own_buffers(self) -> Iterator[tuple[nn.Module, str, Tensor]]:
        """Those that no checkpoint holds, such as rotary frequencies."""
        for holder in self.module.modules():
            names = holder._non_persistent_buffers_set
            yield from ((holder, name, holder._buffers[name]) for name in names if holder._buffers[name] is not None)

    def _compute_buffers(self) -> None:
        """As `from_pretrained` does. The parameters are still on the meta device, so they cost nothing."""
        for holder, name, buffer in self._own_buffers():
            holder._buffers[name] = torch.zeros_like(buffer, device="cpu")
        with torch.random.fork_rng([]):
            self.module.initialize_weights()

    def _enter(self, name: str, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if arguments:
            hidden, *rest = arguments
            return self.runner.part(name, hidden, [*rest, *keywords.values()], lambda x: forward(x, *rest, **keywords))
        if not keywords:
            return forward()
        first = "hidden_states" if "hidden_states" in keywords else next(iter(keywords))
        hidden = keywords.pop(first)
        return self.runner.part(name, hidden, list(keywords.values()), lambda x: forward(**{first: x}, **keywords))

    @contextmanager
    def run_by(self, runner: Runner, device: torch.device) -> Iterator[Any]:
        """The module, ready to be called."""
        if device != self.device:
            for holder, name, buffer in self._own_buffers():
                holder._buffers[name] = buffer.to(device)
        self.runner, self.device = runner, device
        try:
            yield self.module
        finally:
            self.runner = Runner()


def _listed(module: nn.Module, prefix: str) -> Iterator[str]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield prefix + name
        else:
            yield from _listed(child, f"{prefix}{name}.")
