"""Old names, until calibration and qcore_blocktune use `Evaluator` and `Sqnr`."""

from torch import Tensor

from qcore.pipeline.evaluator import Evaluator as OutputJudge
from qcore.pipeline.sqnr import Sqnr

__all__ = ["Fidelity", "OutputJudge"]


class Fidelity(Sqnr):
    def __init__(self, *, parts: bool) -> None:
        super().__init__()
        self._slices = None if parts else {}

    def add(self, reference: Tensor, found: Tensor) -> None:  # type: ignore[override]
        self.accumulate(reference, found)
