import sys

import pytest

from qcore.errors import InputError
from qcore.plugin.usercode import is_reference, load_function


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_file_can_import_its_neighbours_and_replaces_no_module(tmp_path):
    (inner := tmp_path / "my code").mkdir()
    (inner / "neighbour_of_json.py").write_text("VALUE = 7")
    (inner / "json.py").write_text(
        "from dataclasses import dataclass\n@dataclass\nclass Box:\n    value: 'int'\n"
        "def load():\n    from neighbour_of_json import VALUE\n    return Box(VALUE).value\n"
        "if __name__ == '__main__':\n    raise SystemExit\n"
    )
    assert load_function("my code/json.py:load")() == 7
    assert load_function("json:dumps")([1]) == "[1]"


def test_a_module_is_found_in_the_working_folder(tmp_path):
    (tmp_path / "users_own_metric.py").write_text("class Metric:\n    score = staticmethod(lambda: 3)")
    assert load_function("users_own_metric:Metric.score")() == 3


@pytest.mark.parametrize(
    ("reference", "source", "message"),
    [
        ("code.py", "", "write FILE.py:function"),
        ("other.py:load", "", '"other.py" does not exist'),
        ("no_such_module:load", "", "No module named"),
        ("code.py:laod", "def load(): pass", 'did you mean "load"'),
        ("code.py:load", "load = 3", "not a function"),
        ("code.py:load", "def load(:", "SyntaxError.*line 1"),
        ("code.py:load", "1 / 0", "ZeroDivisionError"),
        ("code.py:load", "raise SystemExit(2)", "SystemExit"),
    ],
)
def test_errors_name_the_cause(tmp_path, reference, source, message):
    (tmp_path / "code.py").write_text(source)
    with pytest.raises(InputError, match=message):
        load_function(reference)


def test_a_path_with_a_colon_is_no_reference():
    assert is_reference(r"C:\work\code.py:load")
    assert not any(map(is_reference, [r"C:\work\data", "runs/12:30/data", "data.npz"]))
