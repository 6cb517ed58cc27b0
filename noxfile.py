"""`nox` runs every check, and `nox -s demo` quantizes a public model. Plugins are found by their folders."""

import json
import os
import re
import tempfile
from collections.abc import Iterable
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
    contracts.write_text(plugin_contracts(), encoding="utf-8")
    folders = os.pathsep.join(str(package.parent) for package in PACKAGES)
    session.run("lint-imports", str(contracts), env={"PYTHONPATH": folders})


@nox.session
def check(session: nox.Session) -> None:
    """Types and tests, which share one large environment. Arguments after `--` go to pytest."""
    session.install(
        "--no-compile",  # most modules are never imported
        TORCH,
        *editable([EXTRAS, *(f"./{folder.as_posix()}[test]" for folder in PLUGINS)]),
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
    packages = [f"./{folder.as_posix()}" for folder in plugins]
    session.install("uv")
    session.run_install("uv", "pip", "install", "--resolution", "lowest-direct", *editable([EXTRAS, *packages]))
    # The tests' own tools may be new, but must not bring newer releases of the rest.
    pins = Path(session.create_tmp(), "pins.txt")
    pins.write_text(session.run_install("uv", "pip", "freeze", "--quiet", "--exclude-editable", silent=True) or "")
    tools = editable(f"{package}[test]" for package in packages)
    session.run_install("uv", "pip", "install", "--constraints", pins, "-e", ".", *tools, "hypothesis", "hatchling")
    folders = [folder for folder in plugins if lowest_torch(folder) == Version(torch)]
    if lowest_torch(Path()) == Version(torch):
        folders += [Path("tests"), *EXAMPLES]
    session.run("pytest", *(session.posargs or folders), env=QUIET | {"OMP_NUM_THREADS": "1"})


@nox.session
@nox.parametrize("runtime", [nox.param(name, id=name) for name in ("ncnn", "mnn", "qnn", "rknn")])
def runtimes(session: nox.Session, runtime: str) -> None:
    """The tests of one backend, in its maker's runtime, which `check` lacks. Arguments after `--` go to pytest."""
    env, extra = QUIET | {"OMP_NUM_THREADS": "1"}, f"[{runtime}]"
    if runtime == "rknn":
        env["QCORE_RKNN_PYTHON"], extra = rknn_environment(session), ""
    packages = [
        ".[runtime]",
        f"./plugins/qcore_targets{extra}",
        "./plugins/qcore_blocktune",
        "./plugins/qcore_equalize",
    ]
    session.install("--no-compile", TORCH, *editable(packages), "pytest", "hypothesis")
    session.run("pytest", "plugins/qcore_targets", "-k", f"{runtime} or needs", *session.posargs, env=env)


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
    """qcore beside its peers on public models. Name a suite after `--`, as in `nox -s benchmark -- classifiers`."""
    packages = [".[runtime]", *(f"./{folder.as_posix()}" for folder in PLUGINS)]
    session.install(*nox.project.dependency_groups(PROJECT, "benchmark"), *editable(packages))
    session.install("--no-deps", "ai-edge-quantizer==0.10.0")  # it pins an older LiteRT than qcore-litert needs
    session.run("python", "benchmarks", *session.posargs or ["--help"])


def editable(packages: Iterable[str]) -> list[str]:
    return [word for package in packages for word in ("-e", package)]


def rknn_environment(session: nox.Session) -> str:
    """The interpreter of a second environment, as rknn-toolkit2 needs older releases of torch and onnx than qcore."""
    folder = Path(session.create_tmp(), "rknn").absolute()
    session.install("uv")
    session.run_install("uv", "venv", "--quiet", "--allow-existing", str(folder))
    toolkit = ["rknn-toolkit2~=2.5.0", "setuptools<81"]  # it imports pkg_resources, and does not declare that
    session.run_install("uv", "pip", "install", "--quiet", "--python", str(folder), *toolkit)
    return str(folder / "bin" / "python")  # the toolkit is for Linux only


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
