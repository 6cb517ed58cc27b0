"""An output that ends in .bundle chooses this backend, and with it the recipe w8."""

import qcore


@qcore.hookimpl
def qcore_backends() -> list[qcore.BackendEntry]:
    return [qcore.BackendEntry("bundle", "qcore_bundle.backend:Bundle", endings=[".bundle"], recipe="w8")]
