"""PyTorch modules in and out of qcore. Names are imported on first use, so that the entry point costs nothing."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import qcore

if TYPE_CHECKING:
    from qcore_fxfront.preparing import prepare, to_module
    from qcore_fxfront.quantizable import Quantizable

__all__ = ["Quantizable", "prepare", "qcore_frontends", "to_module"]

_MODULES = {"prepare": "preparing", "to_module": "preparing", "Quantizable": "quantizable"}


def _confidence(source: object) -> float:
    """A frontend that knows a module's own class should be surer of it than this one."""
    if isinstance(source, str | os.PathLike):
        text = str(os.fspath(source))
        is_program = Path(text).suffix.casefold() in (".pt2", ".py") or text.rpartition(":")[0].endswith(".py")
        return 0.9 if is_program else 0.0
    torch = sys.modules.get("torch")  # whoever holds a module has imported it
    return 0.5 if torch and isinstance(source, torch.nn.Module | torch.export.ExportedProgram) else 0.0


@qcore.hookimpl
def qcore_frontends() -> list[qcore.FrontendEntry]:
    return [qcore.FrontendEntry("pytorch", "qcore_fxfront.frontend:TorchFrontend", _confidence)]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'qcore_fxfront' has no attribute '{name}'")
        return getattr(import_module(f"qcore_fxfront.{_MODULES[name]}"), name)
