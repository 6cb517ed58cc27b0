"""A layer as a matrix: whatever the operator, `rows(x) @ matrix` is its output before the bias."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qcore.errors import InputError
from qcore.execute import layouts
from qcore.execute.windows import Window
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.plugin.entries import WeightInput
from qcore.quant.config import QuantConfig
from qcore.quant.quantizer import Quantizer
from qcore.quant.spec import PAIR_LIMIT
from qcore.quant.target import Target


@dataclass(frozen=True)
class Layer:
    """One weight of an operation as [groups, features, channels], with its input as rows, its bias and its quantizer.

    Get them from `job.executor().layers()`. A layer holds no tensor: it reads the graph and the config at each use.

    Each output channel sums over the features of its group. A convolution's features are ordered by kernel position and
    then by input channel. Its groups are groups, and so are the matrices of a stacked weight, such as experts.
    """

    #: The graph that holds the weight.
    graph: Graph
    #: The operation that reads the weight.
    operation: Operation
    #: The `WeightInput` by which the operator declares the weight.
    layout: WeightInput
    #: The config that holds its quantizers.
    config: QuantConfig = field(default_factory=QuantConfig, compare=False)

    @classmethod
    def of(cls, graph: Graph, operation: Operation) -> Layer | None:
        """The first layer of one of ONNX's own operators, if it has one, without quantizers. It needs no registry."""
        found = layouts.present(graph, operation, layouts.standard(operation, graph))
        return cls(graph, operation, found[0]) if found else None

    @property
    def name(self) -> str:
        """The operation's name."""
        return self.operation.name

    @property
    def weight(self) -> Tensor:
        """The float weight in the shape that the operator stores it in, which is the shape that its quantizer takes."""
        return self.graph.constants[self.operation.inputs[self.layout.index]]

    @property
    def matrix(self) -> Tensor:
        """The float weight as [groups, features, channels]. It may be a view, so do not change it in place."""
        return self.to_matrix(self.weight)

    @property
    def bias(self) -> Tensor | None:
        """The operation's own constant bias, one for each output channel, if it has one."""
        return None if self.layout.bias is None else self.graph.constant(self.operation, self.layout.bias)

    @property
    def input(self) -> str:
        """The name of the value that the weight multiplies; "" for a table."""
        return "" if self.layout.data is None else self.operation.inputs[self.layout.data]

    @property
    def routing(self) -> tuple[str, ...]:
        """For experts, the names of the values with each token's choices and with their shares; else nothing."""
        first = self.layout.routing
        return () if first is None else self.operation.inputs[first : first + 2]

    @property
    def quantizer(self) -> Quantizer | None:
        """The weight's quantizer. None where it stays in float, and before the stage `place`."""
        return self.config.input(self.operation, self.layout.index)

    def set_weight(self, weight: Tensor) -> None:
        """Replace the float weight, given in its stored shape. Other layers that shared it keep the old one."""
        self.graph.set_constant(self.operation, self.layout.index, weight)

    def grid(self) -> tuple[Tensor, Tensor]:
        """The scale and the zero point of each weight, both in the shape of `matrix`."""
        scale, zero_point = self._required_quantizer().grid(self.weight)
        return self.to_matrix(scale), self.to_matrix(zero_point)

    def set_codes(self, codes: Tensor) -> None:
        """Choose the weight's codes, given in the shape of `matrix`. Codes that its format cannot hold are refused."""
        quantizer = self._required_quantizer()
        spec, stored = quantizer.spec, self.from_matrix(codes.detach().cpu().float())
        storable = stored.clamp(spec.lowest, spec.highest).to(spec.dtype)
        if not storable.float().equal(stored):
            raise InputError(
                f'the codes of "{self.name}" must be codes of {spec}, from {spec.lowest:g} to {spec.highest:g}; '
                "round and clamp them"
            )
        if spec.pair_bound and spec.pair_sums(stored).max() > PAIR_LIMIT:
            raise InputError(
                f'the codes of features 2k and 2k + 1 of "{self.name}" sum to more than {PAIR_LIMIT}, which overflows '
                "its kernel; keep each code less than one step from its weight"
            )
        quantizer.codes = storable

    def takes_correction(self, target: Target) -> bool:
        """Whether a shift of each output channel, in `config.corrections`, can be deployed on a target."""
        operation, layout = self.operation, self.layout
        if layout.output_axis is None or target.fixed_graph:
            return False
        if layout.bias is not None:
            return self.bias is not None or not operation.input(layout.bias)
        # An Add between an integer kernel and its Q would take the layer off an NPU.
        return self.config.mode(self.graph, operation) != "integer" or operation.kind in target.float_output

    def _required_quantizer(self) -> Quantizer:
        if self.quantizer is None:
            raise InputError(f'"{self.name}" has no quantizer; skip the layers whose `quantizer` is None')
        return self.quantizer

    # The weight's axes

    @property
    def kernel(self) -> tuple[int, ...]:
        """The size of a convolution's kernel; () for any other layer."""
        return tuple(self.weight.shape[2:]) if self.operation.kind in ("Conv", "ConvTranspose") else ()

    @property
    def stack(self) -> tuple[int, ...]:
        """The leading axes of a MatMul's weight that holds several matrices; () for any other layer."""
        return tuple(self.weight.shape[:-2]) if self.operation.kind == "MatMul" else ()

    @property
    def groups(self) -> int:
        """The number of groups."""
        return self._runs * math.prod(self.stack)

    @property
    def _runs(self) -> int:
        """The groups that lie one after another along the stored weight's first axis."""
        return int(self.operation.attributes.get("group", 1)) if self.kernel else self.layout.groups

    @property
    def channel_axis(self) -> int:
        """The stored weight's axis of output channels."""
        return self.layout.axis % self.weight.ndim

    @property
    def feature_axis(self) -> int:
        """The stored weight's axis of input channels."""
        if self.kernel:
            return 1 - self.channel_axis
        is_last = self.channel_axis == self.weight.ndim - 1
        return self.channel_axis - 1 if is_last else self.channel_axis + 1

    @property
    def input_channels(self) -> int:
        """The number of input channels, over all groups. The matrices of a stack count once."""
        return self._length(self.feature_axis)

    @property
    def output_channels(self) -> int:
        """The number of output channels, over all groups. The matrices of a stack count once."""
        return self._length(self.channel_axis)

    def _length(self, axis: int) -> int:
        return self.weight.shape[axis] * (self._runs if axis else 1)

    def per_input(self, vector: Tensor) -> Tensor:
        """One entry for each input channel, shaped to broadcast against `weight`."""
        return self._along(self.feature_axis, vector)

    def per_output(self, vector: Tensor) -> Tensor:
        """One entry for each output channel, shaped to broadcast against `weight`."""
        return self._along(self.channel_axis, vector)

    def _along(self, axis: int, vector: Tensor) -> Tensor:
        sizes = [self._runs] + [1] * (self.weight.ndim - 1)
        sizes[axis] = -1
        shaped = vector.reshape(sizes)
        # Any axis but the first holds one group's channels only, and the first says which group.
        return shaped.repeat_interleave(len(self.weight) // self._runs, 0) if axis and self._runs > 1 else shaped

    def to_matrix(self, stored: Tensor) -> Tensor:
        """A tensor that broadcasts against `weight`, as [groups, features, channels]."""
        arranged = self._by_channel(stored.expand(self.weight.shape))
        return arranged.reshape(*arranged.shape[:2], -1).mT

    def from_matrix(self, matrix: Tensor) -> Tensor:
        """A tensor of [groups, features, channels] in the shape of `weight`."""
        stored = matrix.new_empty(self.weight.shape)
        arranged = self._by_channel(stored)
        expected = [len(arranged), arranged.shape[2:].numel(), arranged.shape[1]]
        if list(matrix.shape) != expected:
            raise InputError(f'"{self.name}" takes [groups, features, channels] = {expected}, not {list(matrix.shape)}')
        arranged.copy_(matrix.mT.reshape(arranged.shape))
        return stored

    def _by_channel(self, stored: Tensor) -> Tensor:
        """As [groups, channels, kernel…, inputs]. It is a view if `stored` is contiguous."""
        if self.stack:
            grouped = stored.flatten(0, -3).movedim(self.channel_axis - stored.ndim, 1)
        else:
            grouped = stored.unflatten(0, (self._runs, -1)).movedim(self.channel_axis + 1, 1)
        return grouped.movedim(2, -1) if grouped.ndim > 2 else grouped

    # The input and the output as rows

    @property
    def is_linear(self) -> bool:
        """Whether its output is known to be `rows(x) @ matrix` plus any bias: a Conv, a Gemm or a MatMul."""
        return self.operation.kind in ("Conv", "Gemm", "MatMul")

    @property
    def is_dense(self) -> bool:
        """Whether it is a Gemm or MatMul that multiplies the last axis of its first input by one matrix."""
        return self.is_linear and self.weight.ndim == 2 and self.layout.index == 1 and self.input_axis == -1

    @property
    def is_plain(self) -> bool:
        """Whether it is dense and nothing more than `nn.Linear`: no factors, and any bias is a constant vector."""
        return self.is_dense and (self.operation.kind == "MatMul" or self.layout.bias is not None)

    @property
    def has_rows(self) -> bool:
        """Whether `rows` works: for a linear layer, and a matrix declared with an input and `output_axis=-1`."""
        is_matrix = self.weight.ndim == 2 and self.groups == 1
        return self.is_linear or (is_matrix and bool(self.input) and self.layout.output_axis == -1)

    @property
    def input_axis(self) -> int:
        """The input's axis of channels, counted from the end, for a convolution or a layer that has rows."""
        if self.operation.kind != "Gemm":
            return self.output_axis
        if self.layout.data == 0:
            return -2 if self.operation.attributes.get("transA") else -1
        return -1 if self.operation.attributes.get("transB") else -2

    @property
    def output_axis(self) -> int:
        """The output's axis of channels, likewise."""
        if self.kernel:
            return -1 - len(self.kernel)
        return -2 if self.is_linear and self.layout.index == 0 else -1

    @property
    def gain(self) -> float:
        """The factor on the product, which is a Gemm's `alpha`. `rows` includes it."""
        return float(self.operation.attributes.get("alpha", 1)) if self.is_linear else 1.0

    @property
    def rows_key(self) -> Hashable:
        """Equal for layers that get the same rows, and can therefore share statistics."""
        window = self._window if self.kernel else None
        return self.input, self._own_input_quantizer, self.groups, self.stack, window, self.input_axis, self.gain

    def quantize_input(self, x: Tensor) -> Tensor:
        """An input from the quantized model, as the weight meets it: rounded, unless its producer did that already."""
        quantizer = self._own_input_quantizer
        return quantizer(x) if quantizer else x

    @property
    def _own_input_quantizer(self) -> Quantizer | None:
        quantizer = None if self.layout.data is None else self.config.input(self.operation, self.layout.data)
        return None if quantizer is self.config.source(self.graph, self.input) else quantizer

    def positions(self, x: Tensor, real: Tensor | None = None) -> Tensor:
        """The numbers of an input's rows. With a mask that broadcasts against it, only of those that read a true."""
        if real is not None:
            windows = self._windows(real.expand_as(x))
            return windows.flatten(-1 - len(self.kernel)).any(-1).flatten().nonzero()[:, 0].cpu()
        windows = self._windows(x[:, :1] if self.kernel else x)  # padding one channel is enough to count them
        return torch.arange(windows.shape[: -1 - len(self.kernel)].numel())

    def rows(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """An input as [groups, rows, features], with a row for each token or patch, or for those at `positions`."""
        windows = self._windows(x)
        if windows.shape[-1] != self.input_channels * math.prod(self.stack):
            raise InputError(f'"{self.name}" takes {self.input_channels} channels, not an input of {list(x.shape)}')
        rows = self._pick(windows, 1 + len(self.kernel), positions)
        return rows if self.gain == 1 else rows * self.gain

    def output_rows(self, y: Tensor, positions: Tensor | None = None) -> Tensor:
        """A value in the shape of its output as [groups, rows, channels], row for row like `rows`."""
        return self._pick(self._channels_last(y, self.output_axis), 1, positions)

    @property
    def _window(self) -> Window:
        return Window.from_attributes(self.kernel, self.operation.attributes)

    def _windows(self, x: Tensor) -> Tensor:
        """With the axes of the output's positions first, then any of the kernel, then the channels of all groups."""
        if not self.has_rows:
            raise InputError(f'the {self.operation.kind} "{self.name}" has no rows; skip the layers without `has_rows`')
        return self._window.unfold(x).movedim(1, -1) if self.kernel else self._channels_last(x, self.input_axis)

    def _channels_last(self, value: Tensor, axis: int) -> Tensor:
        value = value[None] if value.ndim == 1 else value.movedim(axis, -1)
        if not self.stack:
            return value
        # Each matrix of the stack meets the part of the value that broadcasts against it.
        value = value.expand(*torch.broadcast_shapes(value.shape[:-2], self.stack), -1, -1)
        stacked = [axis for axis, size in enumerate(self.stack, -2 - len(self.stack)) if size > 1]
        first = -1 - len(stacked)
        return value.movedim(stacked, list(range(first, -1))).flatten(first)

    def _pick(self, value: Tensor, row_axes: int, positions: Tensor | None) -> Tensor:
        """[groups, rows, ·] from a value whose last axes make a row."""
        places = value.shape[:-row_axes]
        positions = torch.arange(places.numel()) if positions is None else positions
        picked = value[torch.unravel_index(positions.to(value.device), places)]
        taps, width = picked.shape[1:-1].numel(), picked.shape[-1] // self.groups
        return picked.reshape(len(picked), taps, self.groups, width).movedim(2, 0).flatten(2)
