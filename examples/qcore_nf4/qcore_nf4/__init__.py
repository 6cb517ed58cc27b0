"""The number format NF4. A recipe asks for it with `kind = "nf4"` under `[weights]`."""

import qcore


@qcore.hookimpl
def qcore_formats() -> list[qcore.FormatEntry]:
    return [qcore.FormatEntry("nf4", "qcore_nf4.nf4:NormalFloat")]
