"""`accepts` is asked about every model, so it only looks at the name."""

import os

import qcore


def accepts(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and os.fspath(source).endswith(".mlp.json")


@qcore.hookimpl
def qcore_frontends() -> list[qcore.FrontendEntry]:
    return [qcore.FrontendEntry("mlp", "qcore_mlp.frontend:Perceptron", accepts)]
