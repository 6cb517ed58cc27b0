"""Old names, until their callers import `qcore.execute.padding`."""

from qcore.execute.padding import has_mask, real_rows, without_padding

__all__ = ["has_mask", "real_rows", "without_padding"]
