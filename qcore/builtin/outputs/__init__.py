"""Writing so that no input is changed, no file is lost, and an interrupted run leaves what was there before."""

from qcore.plugin.entries import ServiceEntry
from qcore.plugin.hookspecs import hookimpl


@hookimpl
def qcore_services() -> list[ServiceEntry]:
    return [ServiceEntry("file-plan", f"{__name__}.plan:FilePlan")]
