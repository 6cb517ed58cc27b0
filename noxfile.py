"""`nox` runs every check, and `nox -s demo` quantizes a public model. Plugins are found by their folders."""

import json
import os
import re
import tempfile
from pathlib import Path

import nox
from packaging.requirements import Requirement
from packaging.version import Version

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "check"]
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
# One release, so that a new one cannot change a result unnoticed.
TORCH = "torch==2.13.0"
EXTRAS = f".[{','.join(PROJECT['project']['optional-dependencies'])}]"
PLUGINS = sorted(file.parent for file in Path("plugins").glob("*/pyproject.toml"))
EXAMPLES = sorted(file.parent for file in Path("examples").glob("*/pyproject.toml"))
#: The import package of each, which is named as its folder is.
PACKAGES = [folder / folder.name for folder in (*PLUGINS, *EXAMPLES)]
# Sessions add this to the caller's environment, so HF_HUB_* and pip's settings pass through.
QUIET = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@nox.session
def lint(session: nox.Session) -> None:
    """Style and import rules, which need no torch."""
    session.install(*nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")
    contracts = Path(session.create_tmp()) / "plugins.toml"
    contracts.write_text(plugin_contracts())
    folders = os.pathsep.join(str(package.parent) for package in PACKAGES)
    session.run("lint-imports", str(contracts), env={"PYTHONPATH": folders})


@nox.session
def check(session: nox.Session) -> None:
    """Types and tests, which share one large environment. Arguments after `--` go to pytest."""
    editable = [word for folder in PLUGINS for word in ("-e", f"./{folder.as_posix()}[test]")]
    session.install(
        "--no-compile",  # most modules are never imported
        TORCH,
        "-e",
        EXTRAS,
        *editable,
        *nox.project.dependency_groups(PROJECT, "check"),
    )
    session.run("mypy", "qcore", *map(str, PACKAGES))
    session.run("pytest", "-n", "2", *session.posargs, env=QUIET | {"OMP_NUM_THREADS": "1"})


def lowest_torch(folder: Path) -> Version:
    """The oldest release of torch that a package declares."""
    lines = nox.project.load_toml(folder / "pyproject.toml")["project"]["dependencies"]
    (torch,) = (requirement for requirement in map(Requirement, lines) if requirement.name == "torch")
    return next(Version(part.version) for part in torch.specifier if part.operator == ">=")


@nox.session
@nox.parametrize("torch", sorted({str(lowest_torch(folder)) for folder in PLUGINS}))
def lowest(session: nox.Session, torch: str) -> None:
    """The tests on the lowest releases that the packages declare. Plugins that need a newer torch run apart."""
    plugins = [folder for folder in PLUGINS if lowest_torch(folder) <= Version(torch)]
    editable = [word for folder in plugins for word in ("-e", f"./{folder.as_posix()}")]
    session.install("uv")
    session.run_install("uv", "pip", "install", "--resolution", "lowest-direct", "-e", EXTRAS, *editable)
    # The tests' own tools may be new, but must not bring newer releases of the rest.
    pins = Path(session.create_tmp(), "pins.txt")
    pins.write_text(session.run_install("uv", "pip", "freeze", "--quiet", "--exclude-editable", silent=True) or "")
    tools = [word if word == "-e" else f"{word}[test]" for word in editable]
    session.run_install("uv", "pip", "install", "--constraints", pins, "-e", ".", *tools, "hypothesis", "hatchling")
    folders = [folder for folder in plugins if lowest_torch(folder) == Version(torch)]
    if lowest_torch(Path()) == Version(torch):
        folders += [Path("tests"), *EXAMPLES]
    session.run("pytest", *(session.posargs or folders), env=QUIET | {"OMP_NUM_THREADS": "1"})


@nox.session
def demo(session: nox.Session) -> None:
    """Fetch a sentence encoder, quantize it, and verify the result."""
    session.install(TORCH, "-e", ".[runtime]", *nox.project.dependency_groups(PROJECT, "demo"))
    folder = Path("build", "demo")
    model, quantized = str(folder / "model.onnx"), str(folder / "int8.onnx")
    session.run("python", "examples/demo/prepare.py", str(folder), env=QUIET)
    session.run("qcore", "quantize", model, "--data", str(folder / "calibration.npz"), "-o", quantized, env=QUIET)
    session.run("qcore", "verify", model, quantized, "--data", str(folder / "held-out.npz"), env=QUIET)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into build/site. A broken link or anchor fails it."""
    session.install("mkdocs>=1.6,<2")
    session.run("mkdocs", "build", "--strict")


@nox.session(reuse_venv=False)
def installs(session: nox.Session) -> None:
    """As a new user, outside the checkout: the core's wheel alone, each plugin's alone, all, and all from git."""
    script, clone = str(Path("tests", "new_user.py").absolute()), Path.cwd().as_uri()
    with tempfile.TemporaryDirectory() as scratch:
        session.run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", scratch, ".", *(f"./{p}" for p in PLUGINS))
        wheels = {file.name.partition("-")[0]: str(file) for file in Path(scratch).glob("*.whl")}
        session.install(TORCH, wheels.pop("qcore_ptq"))
        with session.chdir(scratch):
            session.run("python", script, env=QUIET)
            for name, wheel in wheels.items():
                before = set(str(session.run("pip", "freeze", silent=True)).splitlines())
                session.install("--find-links", scratch, wheel)  # a plugin may require another
                session.run("python", script, name, env=QUIET)
                # Its dependencies go too, or they would hide one that the next plugin fails to declare.
                added = set(str(session.run("pip", "freeze", silent=True)).splitlines()) - before
                session.run("pip", "uninstall", "--yes", *(re.split("[ =]", line)[0] for line in added), silent=True)
            session.install(*wheels.values())
            session.run("python", script, *wheels, env=QUIET)
            session.run("pip", "uninstall", "--yes", "qcore_ptq", *wheels, silent=True)
            session.install(*(f"git+{clone}#subdirectory={folder.as_posix()}" for folder in PLUGINS), f"git+{clone}")
            session.run("python", script, *wheels, env=QUIET)


@nox.session
def benchmark(session: nox.Session) -> None:
    """qcore beside its peers on public models. It rewrites the table and the chart in docs/benchmarks.md."""
    session.install(*nox.project.dependency_groups(PROJECT, "benchmark"), "-e", ".[runtime]")
    # Quark needs an older onnx than the rest, and compiles its operators when it is first imported.
    quark = Path(session.create_tmp(), "quark").absolute()
    python, env = str(quark / "bin/python"), QUIET | {"CI": "true"}  # NNCF then sends no telemetry
    session.run("python", "-m", "venv", str(quark))
    requirements = nox.project.dependency_groups(PROJECT, "quark")
    session.run(python, "-m", "pip", "install", "-q", TORCH, *requirements, external=True)
    env["PATH"] = os.pathsep.join([session.bin, str(quark / "bin"), os.environ["PATH"]])  # for its ninja
    session.run(python, "-c", "import quark.onnx", env=env, external=True)
    session.run("python", "benchmarks/peers.py", "--quark-python", python, *session.posargs, env=env)


def plugin_contracts() -> str:
    """import-linter cannot find packages by a pattern, so their contracts are written here."""
    names = [package.name for package in PACKAGES]
    return f"""
        [tool.importlinter]
        root_packages = {json.dumps(names)}

        [[tool.importlinter.contracts]]
        name = "No plugin imports another"
        type = "independence"
        modules = {json.dumps(names)}
    """
