"""What plugins may use. import-linter sees modules, and these tests see names."""

import ast
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import pytest

import qcore

ROOT = Path(__file__).parents[2]
MODULES = [import_module(f"qcore.{found.name}") for found in iter_modules(qcore.__path__) if found.name != "__main__"]
PUBLIC = {module.__name__: set(module.__all__) for module in MODULES if hasattr(module, "__all__")}
PUBLIC["qcore"] = {*qcore.__all__, *(name.removeprefix("qcore.") for name in PUBLIC)}
PACKAGES = [
    file.parent / file.parent.name for top in ("plugins", "examples") for file in ROOT.glob(f"{top}/*/pyproject.toml")
]


def test_the_lazy_table_the_typed_imports_and_all_agree():
    tree = ast.parse(Path(qcore.__file__).with_suffix(".pyi").read_text(encoding="utf-8"))
    typed = {alias.asname: node.module for node in tree.body for alias in node.names}
    assert typed == {name: f"qcore.{module}" for name, module in qcore._HOMES.items()}
    assert all(hasattr(qcore, name) for name in qcore.__all__)


def private_uses(source):
    uses = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and not node.level:
            uses += [(node.module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Import):
            uses += [alias.name.rpartition(".")[::2] for alias in node.names]
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in PUBLIC:
            uses.append((ast.unparse(node.value), node.attr))
    ours = [(module, name) for module, name in uses if module.partition(".")[0] == "qcore"]
    return [f"{module}.{name}" for module, name in ours if name not in PUBLIC.get(module, ())]


@pytest.mark.parametrize(
    "source",
    [
        "import qcore.builtin",
        "from qcore.graph.graph import Graph",
        "from qcore import _MODULES",
        "qcore.testing._open",
    ],
)
def test_a_private_use_is_seen(source):
    assert private_uses(source)


@pytest.mark.parametrize("package", sorted(PACKAGES), ids=lambda package: package.name)
def test_a_plugin_uses_only_public_names(package):
    assert (package / "__init__.py").exists(), "a plugin's package is named as its folder is"
    found = {file.name: private_uses(file.read_text(encoding="utf-8")) for file in package.rglob("*.py")}
    assert {name: uses for name, uses in found.items() if uses} == {}
