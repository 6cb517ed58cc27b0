"""A program that was written against a release keeps working."""

import json
import runpy
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RELEASES = sorted(HERE.glob("*/surface.json"))
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(scope="module")
def today():
    surface = runpy.run_path(str(HERE / "surface.py"))
    for module in surface["MODULES"]:
        pytest.importorskip(module)
    return surface["describe"]()


def breaks(old, new):
    """Why a call that fitted the old parameters may not fit the new."""
    found, by_name = [], {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            found += [] if any(other == kind for _, other, _ in new) else [f"*{name} is gone"]
        elif name not in by_name:
            found.append(f"{name} is gone")
        elif kind in POSITIONAL and by_name[name][:2] != (place, kind):
            found.append(f"{name} has moved")
        elif default not in ("required", by_name[name][2]):
            found.append(f"{name} has another default")
    known = {name for name, _, _ in old}
    added = (item for item in new if item[0] not in known and not item[1].startswith("VAR_"))
    return found + [f"{name} is new and required" for name, _, default in added if default == "required"]


@pytest.mark.parametrize(
    "new",
    [
        [],
        [["b", "POSITIONAL_OR_KEYWORD", "2"], ["a", "POSITIONAL_OR_KEYWORD", "1"]],
        [["a", "KEYWORD_ONLY", "1"]],
        [["a", "POSITIONAL_OR_KEYWORD", "2"]],
        [["a", "POSITIONAL_OR_KEYWORD", "1"], ["b", "KEYWORD_ONLY", "required"]],
    ],
)
def test_a_break_is_seen(new):
    assert breaks([["a", "POSITIONAL_OR_KEYWORD", "1"]], new)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)
def test_every_name_is_there_and_takes_the_same_calls(release, today):
    released, names = json.loads(release.read_text())["names"], today["names"]
    assert sorted(released.keys() - names.keys()) == []
    found = {name: breaks(old, names[name] or []) for name, old in released.items() if old is not None}
    assert {name: reasons for name, reasons in found.items() if reasons} == {}


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)
def test_every_entry_is_there_with_its_options_and_flags(release, today):
    released, entries = json.loads(release.read_text())["entries"], today["entries"]
    assert sorted(released.keys() - entries.keys()) == []
    for name, old in released.items():
        new = entries[name]
        assert sorted(old.keys() - new.keys()) == [], name
        if name.startswith("command"):
            assert all(old.get(flag, {}).get("required") for flag in new if new[flag]["required"]), name
            assert all(new[flag]["takes"] == old[flag]["takes"] for flag in old), name
            assert all({*old[flag]["choices"]} <= {*new[flag]["choices"]} for flag in old), name
        else:
            assert all(old.get(option) == "required" for option in new if new[option] == "required"), name
