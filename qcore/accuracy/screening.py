"""An old name, until placement imports `qcore.execute.screening`."""

from qcore.execute.screening import ALWAYS_ZERO

__all__ = ["ALWAYS_ZERO"]
