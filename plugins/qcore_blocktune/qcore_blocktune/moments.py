"""The sums over a layer's inputs from which its least-squares problem follows."""

from __future__ import annotations

from torch import Tensor

from qcore.execute import ProcessGroup

#: The Hessian is symmetric: in strips of this height only its upper half is summed.
_STRIP = 384


class Moments:
    """First and second moments of features and of targets, both [groups, rows, ·]. Their size ignores the rows."""

    def __init__(self, features: Tensor, targets: Tensor) -> None:
        groups, _, width = features.shape
        self.count, self.device = 0, features.device
        # Sums around the first mean lose nothing to cancellation when they are centred later.
        self._origin = features.mean(1, keepdim=True)
        self._features, self._targets = self._origin * 0, targets.new_zeros(groups, 1, targets.shape[2])
        self._square = features.new_zeros(groups, width, width)
        self._cross = features.new_zeros(groups, width, targets.shape[2])
        self.add(features, targets)

    def add(self, features: Tensor, targets: Tensor) -> None:
        shifted = features - self._origin
        self.count += features.shape[1]
        self._features += shifted.sum(1, keepdim=True)
        self._targets += targets.sum(1, keepdim=True)
        self._cross.baddbmm_(shifted.mT, targets)
        for start in range(0, shifted.shape[2], _STRIP):
            strip = slice(start, start + _STRIP)
            self._square[:, strip, start:].baddbmm_(shifted[:, :, strip].mT, shifted[:, :, start:])

    def merge(self, processes: ProcessGroup) -> None:
        """Take in the rows of the other processes, once all sums are around the same origin."""
        if processes.size == 1:
            return
        origin = processes.agree(self._origin.cpu()).to(self._origin.device)
        shift, self._origin = self._origin - origin, origin
        moved = self._features + self.count * shift
        self._square.baddbmm_(self._features.mT, shift).baddbmm_(shift.mT, moved)
        self._cross.baddbmm_(shift.mT, self._targets)
        self._features, self.count = moved, sum(processes.gather(self.count))
        processes.add([self._features, self._targets, self._square, self._cross])

    def means(self) -> tuple[Tensor, Tensor]:
        """Of the features and of the targets, each [groups, 1, ·]."""
        return self._origin + self._features / self.count, self._targets / self.count

    def products(self, *, centred: bool) -> tuple[Tensor, Tensor]:
        """The mean of xᵀx and of xᵀt. A layer whose bias absorbs the means wants them centred."""
        offset, (mean, target) = self._features / self.count, self.means()
        square = self._square.triu().add_(self._square.triu(1).mT).div_(self.count).baddbmm_(offset.mT, -offset)
        cross = (self._cross / self.count).baddbmm_(offset.mT, -target)
        return (square, cross) if centred else (square.baddbmm_(mean.mT, mean), cross.baddbmm_(mean.mT, target))
