"""Giving a file the model's feeds, and getting the model's outputs back: by name, in its layout, and as floats."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

import qcore
from qcore.onnx import FixedSizes
from qcore_litert.lowering.layout import channels_last
from qcore_litert.ultralytics import pixel_factors, read_metadata
from qcore_litert.verify.reading import Array, LiteFile, invoke, open_interpreter

Feed = Mapping[str, Any]


class Adapter:
    def __init__(self, executor: qcore.Executor, file: LiteFile) -> None:
        graph = executor.graph
        self.graph, self.file, self.executor = graph, file, executor
        self.interpreter = open_interpreter(file.content)
        self._parts = file.interface.parts if file.interface else {}
        self._theirs = read_metadata(file.content)
        self._ports = self.interpreter.get_input_details()
        outputs = [part for name in graph.outputs for part in self._parts.get(name, (0, [name]))[1]]
        #: The model's name for each of the file's inputs and outputs, in the file's order.
        self._inputs, self._outputs = self._named("inputs", list(graph.inputs)), self._named("outputs", outputs)
        self._shapes: dict[object, dict[str, torch.Size]] = {}

    def _named(self, side: str, names: list[str]) -> list[str]:
        """By the signature, by the tensors' names, or else by position."""
        indices = list(getattr(self.file.main, side))
        if len(indices) != len(names):
            raise qcore.InputError(f'"{self.file.path}" has {len(indices)} {side}, but the model has {len(names)}')
        signatures = [item for item in self.file.model.signatureDefs or () if item.subgraphIndex == 0]
        signed = {item.tensorIndex: item.name.decode() for item in getattr(signatures[0], side)} if signatures else {}
        labels = [signed.get(index, "") for index in indices]
        for given in (labels, list(map(self.file.name, indices))):
            if sorted(given) == sorted(names):
                return given
        if not all(label[-1:].isdigit() for label in labels):
            return names
        ranked = sorted(labels, key=lambda label: (len(label), label))  # converters number them, in any order
        return [names[ranked.index(label)] for label in labels]

    def run(self, feed: Feed) -> dict[str, torch.Tensor]:
        """A batch is run in pieces of the size that the file takes."""
        pieces = [self._run_piece(piece) for piece in self.pieces(feed)]
        outputs = {}
        for name, shape in self._output_shapes(feed).items():
            parts = [piece[name] for piece in pieces]
            axes = [axis for axis, size in enumerate(shape) if size != parts[0].shape[axis]]
            outputs[name] = torch.cat(parts, axes[0])[tuple(map(slice, shape))] if axes else parts[0]
        return outputs

    def pieces(self, feed: Feed) -> Iterator[dict[str, torch.Tensor]]:
        tensors = {name: torch.as_tensor(feed[name]).cpu() for name in self._inputs}
        cuts = {}
        for name, port in zip(self._inputs, self._ports, strict=True):
            _, sizes = self._fitting(name, tensors[name].shape, port)
            for axis, size in enumerate(sizes):
                if size != tensors[name].shape[axis]:
                    cuts[name] = axis, size
        count = max((math.ceil(tensors[name].shape[axis] / size) for name, (axis, size) in cuts.items()), default=1)
        for index in range(count):
            piece = dict(tensors)
            for name, (axis, size) in cuts.items():
                rows = torch.arange(index * size, (index + 1) * size) % tensors[name].shape[axis]
                piece[name] = tensors[name].index_select(axis, rows)
            yield piece

    def _fitting(self, name: str, shape: Sequence[int], port: Mapping[str, Any]) -> tuple[tuple[int, ...], list[int]]:
        """The order in which the file has an input's axes, and its sizes on the model's. Only the batch may differ."""
        declared, rank = self.graph.inputs[name].shape or (), len(shape)
        batch = next((axis for axis, size in enumerate(declared) if not isinstance(size, int)), 0)
        wanted = [int(size) for size in port["shape_signature"]]
        orders = self._orders(name, rank) if rank == len(wanted) else []
        for order in orders:
            sizes = [wanted[order.index(axis)] for axis in range(rank)]
            sizes = [given if size < 0 else size for size, given in zip(sizes, shape, strict=True)]
            if all(size == shape[axis] or axis == batch for axis, size in enumerate(sizes)):
                return order, sizes
        raise qcore.InputError(
            f'"{self.file.path}" takes "{name}" as {wanted}, but the samples have {list(shape)}; '
            "give samples of its size"
        )

    def fixed_sizes(self) -> FixedSizes:
        """Another tool's layout is known only by sizes that fit, so only qcore's own files tell theirs."""
        shapes: dict[str, list[int]] = {}
        for name, port in zip(self._inputs, self._ports, strict=True):
            sizes = [int(size) for size in port["shape_signature"]]
            orders = self._orders(name, len(sizes))
            if len(orders) == 1:
                shapes[name] = [sizes[orders[0].index(axis)] for axis in range(len(sizes))]
        return FixedSizes(self.graph, shapes)

    def _orders(self, name: str, rank: int) -> list[tuple[int, ...]]:
        """The layouts that an input or output may have. Another tool's file shows its own only by its sizes."""
        plain = tuple(range(rank))
        if self.file.interface:
            return [channels_last(rank) if name in self.file.interface.channels_last else plain]
        return [plain, channels_last(rank)] if rank > 2 else [plain]

    def encode(self, piece: Feed) -> list[Array]:
        inputs = []
        for name, port in zip(self._inputs, self._ports, strict=True):
            values = piece[name].permute(self._fitting(name, piece[name].shape, port)[0]).numpy()
            scale, zero_point = port["quantization"]
            if scale and values.dtype.kind == "f":
                limits = np.iinfo(port["dtype"])
                values = np.clip(np.round(values / scale) + zero_point, limits.min, limits.max)
            inputs.append(np.asarray(values, port["dtype"], order="C"))
        return inputs

    def _run_piece(self, piece: Feed) -> dict[str, torch.Tensor]:
        results = zip(self.file.main.outputs, invoke(self.interpreter, self.encode(piece)), strict=True)
        given = dict(zip(self._outputs, (torch.tensor(self.file.decode(*result)) for result in results), strict=True))
        given = {name: self._in_pixels(value) for name, value in given.items()}
        outputs = {}
        for name, shape in self._output_shapes(piece).items():
            axis, parts = self._parts.get(name, (0, [name]))
            whole = self._in_model_layout(name, {part: given[part] for part in parts}, axis, shape)
            if self.file.interface and (order := self.file.interface.orders.get(name)):
                whole = whole.index_select(axis, torch.tensor(order))
            outputs[name] = whole.to(self.graph.outputs[name].dtype or whole.dtype)
        return outputs

    def _in_pixels(self, output: torch.Tensor) -> torch.Tensor:
        """As Ultralytics' loader gives an output, if the file is for that."""
        image = [int(size) for size in self._ports[0]["shape"]]
        factors = pixel_factors(self._theirs, image, output.shape) if self._theirs and len(image) == 4 else None
        return output if factors is None else output * factors

    def _in_model_layout(self, name: str, parts: dict[str, torch.Tensor], axis: int, shape: torch.Size) -> torch.Tensor:
        for orders in zip(*(self._orders(part, value.ndim) for part, value in parts.items()), strict=True):
            turned = [
                value.permute(np.argsort(order).tolist()) for value, order in zip(parts.values(), orders, strict=True)
            ]
            whole = torch.cat(turned, axis) if len(turned) > 1 else turned[0]
            if [size for size in whole.shape if size != 1] == [size for size in shape if size != 1]:
                return whole.reshape(shape)
        found = " and ".join(str(list(value.shape)) for value in parts.values())
        raise qcore.InputError(f'"{self.file.path}" gives "{name}" as {found}, but the model gives {list(shape)}')

    def _output_shapes(self, feed: Feed) -> dict[str, torch.Size]:
        key = tuple(tuple(feed[name].shape) for name in self._inputs)
        if key not in self._shapes:
            with torch.no_grad():
                self._shapes[key] = {name: value.shape for name, value in self.executor.run(feed).items()}
        return self._shapes[key]
