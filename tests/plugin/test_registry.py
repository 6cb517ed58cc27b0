"""Plugins as pip leaves them: a module and a .dist-info folder on the path."""

import json
import re
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import qcore
from qcore.cli import main
from qcore.onnx import write_onnx
from qcore.plugin import catalog
from qcore.plugin.hookspecs import HOOKS
from qcore.testing import GraphBuilder, run_pass

PASS = """
import qcore

class Mark:
    def run(self, job):
        job.details["ran"] = __name__

@qcore.hookimpl
def qcore_passes():
    return [qcore.PassEntry("NAME", Mark)]
"""
RETURN = '[qcore.PassEntry("NAME", Mark)]'


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(module, source):
        (tmp_path / f"{module}.py").write_text(source)
        info = tmp_path / f"{module}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[qcore]\n{module} = {module}\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def run(choice):
    net = GraphBuilder()
    return run_pass(net.build(net.op("Relu", net.input(2))), choice).details.get("ran")


def listed(capsys):
    assert main(["plugins", "--json"]) == 0
    return {plugin["package"]: plugin for plugin in json.loads(capsys.readouterr().out)["plugins"]}


def test_an_installed_plugin_is_listed_and_runs(install, capsys):
    install("sound", 'print("a banner")' + PASS)
    assert listed(capsys)["sound"] == {
        "name": "sound",
        "package": "sound",
        "version": "1.2",
        "offers": {"passes": ["NAME"]},
        "problems": [],
    }
    assert run("NAME") == "sound"


FAULTS = {
    "No module named 'absent'": "import absent" + PASS,
    "SyntaxError": "def (" + PASS,
    "SystemExit": "raise SystemExit(3)" + PASS,
    'no hook "qcore_pases"; did you mean "qcore_passes"': PASS.replace("qcore_passes", "qcore_pases"),
    "lacks the decorator": PASS.replace("@qcore.hookimpl", ""),
    "implements no hook": "",
    "PluginValidationError": PASS.replace("qcore_passes()", "qcore_passes(registry)"),
    "must return a list of qcore.PassEntry": PASS.replace(RETURN, "[Mark]"),
    "must return a list": PASS.replace("PassEntry", "ObserverEntry"),
    "returned nothing": PASS.replace("return ", ""),
    "ZeroDivisionError": PASS.replace(RETURN, "1 / 0"),
    'did you mean "tune"': PASS.replace("Mark)", 'Mark, "tuning")'),
    "must be text": PASS + "@qcore.hookimpl\ndef qcore_commands(): return [qcore.CommandEntry('c', Mark, None)]",
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_faulty_plugin_is_explained_and_harms_no_other(install, capsys, words):
    install("faulty", FAULTS[words])
    install("sound", PASS.replace("NAME", "mark"))
    plugins = listed(capsys)
    assert (plugins["faulty"]["offers"], plugins["sound"]["problems"]) == ({}, [])
    assert words in plugins["faulty"]["problems"][0]
    assert run("mark") == "sound"
    with pytest.raises(qcore.InputError, match="the plugin faulty failed to load"):
        run("NAME")


def test_a_late_import_fails_only_when_its_entry_is_used(install):
    install("late", PASS.replace("Mark)", '"absent:Mark")'))
    assert run("clean-up") is None
    with pytest.raises(qcore.InputError, match='"absent:Mark" cannot be imported'):
        run("NAME")


def test_a_built_in_keeps_its_name(install, capsys):
    install("usurper", PASS.replace("NAME", "clean-up"))
    assert run("clean-up") is None
    plugins = listed(capsys)
    assert plugins["usurper"]["problems"] == ['its pass "clean-up" is ignored, as a built-in has that name']
    assert plugins["qcore-ptq"]["problems"] == []


def test_a_clash_names_both_packages_and_only_when_the_name_is_used(install, capsys):
    install("one", PASS.replace(RETURN, RETURN + ' + [qcore.PassEntry("own", Mark)]'))
    install("two", PASS)
    assert run("own") == "one"
    with pytest.raises(qcore.InputError, match="both one and two"):
        run("NAME")
    assert main(["plugins"]) == 0
    assert 'its pass "NAME" cannot be used, as two has one of that name too' in capsys.readouterr().out


def test_discovery_can_be_turned_off(install):
    install("sound", PASS)
    assert qcore.Registry(discover=False).find(qcore.PassEntry, "NAME") is None


def test_a_missing_first_party_name_says_what_to_install():
    with pytest.raises(qcore.InputError, match=r'not installed; in a clone, "pip install \./plugins/qcore_equalize"'):
        qcore.Registry(discover=False).get(qcore.PassEntry, "equalize")


def test_the_install_command_names_the_folder_of_each_plugin_that_is_needed():
    root = Path(__file__).parents[2]
    projects = {
        f"./plugins/{file.parent.name}": tomllib.loads(file.read_text("utf-8"))["project"]
        for file in root.glob("plugins/*/pyproject.toml")
    }
    for project in projects.values():
        needed = {project["name"], *re.findall(r"qcore-\w+", " ".join(project["dependencies"]))}
        folders = {folder for folder, other in projects.items() if other["name"] in needed}
        assert set(re.findall(r"\./[\w/]+", catalog.install_hint(project["name"]))) == folders


def test_registries_share_nothing():
    first = qcore.Registry(discover=False)
    second = first.copy()
    second.register(qcore.PassEntry("mine", object))
    assert [registry.find(qcore.PassEntry, "mine") is None for registry in (first, second)] == [True, False]


def test_in_a_script_a_faulty_plugin_raises_and_adds_nothing():
    registry = qcore.Registry(discover=False)
    plugin = SimpleNamespace(
        qcore_passes=qcore.hookimpl(lambda: [qcore.PassEntry("mine", object)]),
        qcore_recipes=qcore.hookimpl(lambda: ["int9"]),
    )
    with pytest.raises(qcore.InputError, match="qcore_recipes must return"):
        registry.register(plugin)
    assert registry.find(qcore.PassEntry, "mine") is None


def test_every_built_in_entry_loads():
    registry = qcore.Registry(discover=False)
    for kind in HOOKS.values():
        loaded = [entry.load() for entry in registry.entries(kind)]
        assert any(loaded)


def test_a_faulty_accepts_stops_nothing_else(tmp_path, caplog):
    faulty = [qcore.FrontendEntry("odd", "a:b", lambda s: s.missing), qcore.BackendEntry("odd", "a:b", lambda s: s.no)]
    net, registry = GraphBuilder(), qcore.Registry(faulty)
    write_onnx(net.build(net.op("Relu", net.input(2))), path := tmp_path / "model.onnx")
    assert qcore.load(path, registry=registry).operations[0].type == "Relu"
    assert 'the frontend "odd" is passed over' in caplog.text
    with pytest.raises(qcore.InputError, match='there is no backend "other"'):
        qcore.quantize(path, backend="other", registry=registry)
