"""What readers of samples are made of."""

from qcore.data.padding import has_mask, real_rows, without_padding
from qcore.execute.samples import spread
from qcore.plugin.usercode import load_function

__all__ = ["has_mask", "load_function", "real_rows", "spread", "without_padding"]
