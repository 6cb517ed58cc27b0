"""The geometry of a sliding window, which convolutions, pools and `Layer` share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional


def pad_last(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """Pad the last axes with a constant. A negative amount crops."""
    if not any(before) and not any(after):
        return x
    amounts = [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair]
    if min(amounts) < 0 < max(amounts):  # torch crops first, so it could not cut into the other side's padding
        x, amounts = functional.pad(x, [max(n, 0) for n in amounts], value=value), [min(n, 0) for n in amounts]
    return functional.pad(x, amounts, value=value)


def split_padding(totals: Sequence[int], auto_pad: str) -> tuple[list[int], list[int]]:
    """Half of each total for either side. SAME_UPPER puts the odd one at the end, the others at the start."""
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


@dataclass(frozen=True)
class Window:
    """ONNX's attributes of a sliding window, with their defaults filled in."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    auto_pad: str

    @classmethod
    def of(
        cls, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int], auto_pad: str
    ) -> Window:
        ones = (1,) * len(kernel)
        pads = pads if pads and auto_pad != "VALID" else (0, 0) * len(kernel)
        return cls(tuple(kernel), tuple(strides or ones), tuple(dilations or ones), tuple(pads), auto_pad)

    @classmethod
    def from_attributes(cls, kernel: Sequence[int], attributes: Mapping[str, Any]) -> Window:
        strides, dilations, pads = (attributes.get(key, ()) for key in ("strides", "dilations", "pads"))
        return cls.of(kernel, strides, dilations, pads, attributes.get("auto_pad", "NOTSET"))

    @property
    def spans(self) -> list[int]:
        """How far the window reaches, gaps included."""
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    def padding(self, x: Tensor) -> tuple[list[int], list[int]]:
        """The amounts before and after each spatial axis of an input."""
        if not self.auto_pad.startswith("SAME"):
            return list(self.pads[: len(self.kernel)]), list(self.pads[len(self.kernel) :])
        axes = zip(x.shape[2:], self.spans, self.strides, strict=True)
        totals = [max(0, (size - 1) // stride * stride + span - size) for size, span, stride in axes]
        return split_padding(totals, self.auto_pad)

    def unfold(self, x: Tensor) -> Tensor:
        """The windows of an input, as a view of [batch, channels, positions…, kernel…] once it is padded."""
        x = pad_last(x, *self.padding(x))
        for axis, span in enumerate(self.spans):
            x = x.unfold(2 + axis, span, self.strides[axis])[..., :: self.dilations[axis]]
        return x

    def overhang(self, x: Tensor) -> list[int]:
        """How far past the padding `ceil_mode` takes the last window. None may start after the input's end."""
        amounts = []
        for size, span, stride, before, after in zip(
            x.shape[2:], self.spans, self.strides, *self.padding(x), strict=True
        ):
            room = before + size + after - span
            extra = -room % stride
            amounts.append(extra if room + extra < before + size else 0)
        return amounts
