"""A module that is also a graph: its layers come from generated source, and their tensors are the graph's constants."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from qcore import Executor, Graph, InputError, Operation, QuantConfig, Registry
from qcore_fxfront import dropouts, trees
from qcore_fxfront.notes import interface
from qcore_fxfront.runtime import check_gradient
from qcore_fxfront.source import generate

#: The attributes that calibration adds to those of the source.
_ADDED = ("quantization", "layout")


class _TrainingExecutor(Executor):
    """Leaves Dropout and BatchNorm to the module's layers, which follow `train()`."""

    modules: Mapping[str, nn.Module] = {}
    training = False

    def apply(self, operation: Operation, inputs: Sequence[Any]) -> list[Any]:
        if dropouts.layer_class(self.graph, operation) == dropouts.DETACH:
            return [inputs[0].detach()]
        layer = self.modules.get(operation.name)
        outputs = super().apply(operation, inputs) if layer is None else [layer(inputs[0])]
        if self.training:
            check_gradient(operation.kind, inputs, outputs)
        return outputs


class Connected(nn.Module):
    def __init__(
        self, graph: Graph, folder: Path | None, registry: Registry | None, own_layers: Mapping[str, nn.Module]
    ) -> None:
        super().__init__()
        #: One object for the module's life. Its constants are views of the module's tensors.
        self.graph = Graph(name=graph.name)
        self.folder = folder
        #: By path: the user's layers that act only in training. The source has an Identity for each.
        self._own_layers = dict(own_layers)
        self._registry = registry or Registry()
        self._executor: _TrainingExecutor | None = None
        self._device = torch.device("cpu")

    @property
    def source(self) -> str:
        return self._source.text

    def __getitem__(self, index: int) -> nn.Module:
        """A layer of what was an nn.Sequential."""
        if (layer := self._modules.get(str(index))) is None:
            raise IndexError(f"the module has no layer {index}")
        return layer

    def snapshot(self) -> Graph:
        """An independent copy of the graph as it is deployed: on the CPU, and without Dropout."""
        graph = self.graph.copy()
        graph.constants |= self._bound(lambda tensor: tensor.detach().to("cpu", copy=True))
        dropouts.strip(graph)
        return graph

    def _bound(self, convert: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> dict[str, Tensor]:
        """The module's tensors, by the names of the constants that they are."""
        tensors, bound = dict[str, Tensor](), {}
        for name, (key, transposed) in self._source.bindings.items():
            if key not in tensors:
                path, _, field = key.rpartition(".")
                tensors[key] = convert(getattr(self.get_submodule(path), field))
            bound[name] = tensors[key].t() if transposed else tensors[key]
        return bound

    def _connect(self) -> None:
        self.graph.constants |= self._bound(Tensor.detach)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._device, self._executor = fn(torch.empty(0, device=self._device)).device, None
        self._connect()
        return self

    def _regenerate(self, graph: Graph) -> None:
        """Take the form of a graph without Dropout. A parameter that keeps its name and shape stays the same object."""
        graph = graph.copy()
        dropouts.restore(graph)
        self._source, module = generate(graph, {*dir(type(self)), *vars(self), "_source", *_ADDED})
        for name, path in self._source.layers.items():
            if (own := self._own_layers.get(name.partition("@")[0])) is not None:
                module.set_submodule(path, own)
        module.to(self._device)
        modes = {path: layer.training for path, layer in self.named_modules()}
        old, kept = dict(self.named_parameters()), dict[Tensor, nn.Parameter]()
        for path, layer in module.named_modules():
            layer.training = modes.get(path, self.training)
            for name, new in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
                earlier = old.get(f"{path}.{name}".lstrip("."))
                if earlier is not None and new not in kept and (earlier.shape, earlier.dtype) == (new.shape, new.dtype):
                    earlier.data, kept[new] = new.data, earlier
                setattr(layer, name, kept.get(new, new))
        for table in ("_modules", "_parameters", "_buffers"):
            vars(self)[table] = vars(module)[table]
        _move_graph(graph, self.graph)
        self._executor = None
        self._connect()

    def _write_source(self) -> None:
        if self.folder:
            state = self.state_dict()
            own = {key: value for key, value in state.items() if key.partition(".")[0] not in _ADDED}
            self._source.write(self.folder, own)

    def _arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Tensor]]:
        """The arguments of a call in the source's order, and the graph's feed."""
        notes = interface(self.graph)
        expected = dict(notes.arguments)
        takes = f"{self._source.name} was captured with the arguments {', '.join(expected)}"
        if any(value is not None for value in args[notes.positional :]):
            raise InputError(f"{takes}, of which {notes.positional} can be given by position, not {len(args)}")
        given = dict(zip(expected, args[: notes.positional], strict=False))
        unknown = {name for name, value in kwargs.items() if name not in expected and value is not None}
        if extra := [name for name in kwargs if name in given or name in unknown]:
            raise InputError(f'{takes}; "{extra[0]}" is given twice, or was not in the example')
        given = {name: content for name, (kind, content) in expected.items() if kind == "value"} | given | dict(kwargs)
        if missing := [name for name in expected if name not in given]:
            raise InputError(f'{takes}, but "{missing[0]}" is missing')
        if converted := [getattr(torch, name) for name in notes.converted]:
            given = trees.mapped(given, lambda x: x.float() if isinstance(x, Tensor) and x.dtype in converted else x)
        feed = dict(pair for name, tree in expected.items() for pair in trees.gather(tree, given[name], name))
        for name, tensor in feed.items():
            self._check_shape(name, tensor)
        return [given[name] for name in expected], feed

    def _check_shape(self, name: str, tensor: Tensor) -> None:
        """The graph has fixed sizes built in, and on others it could give a wrong answer in silence."""
        kind = self.graph.inputs[name]
        shape = tensor.shape if kind.shape is None else kind.shape
        pairs = zip(shape, tensor.shape, strict=False)
        if len(shape) != tensor.ndim or any(isinstance(size, int) and size != found for size, found in pairs):
            raise InputError(
                f'the input "{name}" was captured as {kind}, but is {list(tensor.shape)}; '
                'capture it with an example of this size, or with dynamic="all"'
            )

    def _simulate(self, feed: dict[str, Tensor], config: QuantConfig) -> Any:
        if self._executor is None:
            self._executor = _TrainingExecutor(self.graph, registry=self._registry, device=self._device)
        self._executor.config, self._executor.training = config, self.training
        self._executor.modules = {
            name: self.get_submodule(path)
            for name, path in self._source.layers.items()
            if self.graph[name].kind in ("Dropout", "BatchNormalization")
        }
        outputs = self._executor.run(self._bound() | feed)
        # The executor's convolutions leave their channels last, which a user's `view` would refuse.
        outputs = {name: tensor.to(self._device).contiguous() for name, tensor in outputs.items()}
        return trees.build(interface(self.graph).result, outputs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_executor": None, "_registry": _Shared(self._registry)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_own_layers": {}} | state, _registry=state["_registry"].registry or Registry())
        self._connect()


class _Shared:
    """A registry holds modules: copies share it, and a pickle goes without."""

    def __init__(self, registry: Registry | None = None) -> None:
        self.registry = registry

    def __deepcopy__(self, memo: Any) -> _Shared:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shared, ()


def _move_graph(source: Graph, into: Graph) -> None:
    """Move all of one graph into another, whose holders then see the change."""
    owners = {operation: source.owner(operation) for operation in source.walk()}
    for graph in (into, source):
        for operation in graph.operations:
            graph.remove(operation)
    for name, value in vars(source).items():
        if not name.startswith("_") and name != "readers":  # a reader is code, which a pickle may not take
            setattr(into, name, value)
    for operation, owner in owners.items():
        into.insert(operation, into=into if owner is source else owner)
