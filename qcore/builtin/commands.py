"""The commands that every installation has."""

from qcore.plugin.entries import CommandEntry
from qcore.plugin.hookspecs import hookimpl


@hookimpl
def qcore_commands() -> list[CommandEntry]:
    return [
        CommandEntry("quantize", "qcore.cli.quantize:Quantize", "write a quantized model"),
        CommandEntry("verify", "qcore.cli.verify:Verify", "compare a quantized file with its original"),
        CommandEntry("plugins", "qcore.cli.plugins:Plugins", "list the plugins, what they offer, and what is wrong"),
    ]
