import json
import subprocess
import sys
from importlib import metadata

import pytest

from qcore.cli import main

LIGHT = """
import sys
from qcore.cli import main
try:
    main(sys.argv[1:])
finally:
    print("heavy:", sorted({"torch", "onnx", "onnxruntime"} & set(sys.modules)))
"""


@pytest.mark.parametrize("command", ["--help", "plugins", "verify --help", "quantize --help"])
def test_help_and_the_list_import_neither_torch_nor_onnx(command):
    run = subprocess.run([sys.executable, "-c", LIGHT, *command.split()], capture_output=True, text=True, check=True)
    assert run.stdout.count("\n") > 5
    assert run.stdout.endswith("heavy: []\n")


def test_the_core_lists_its_version_and_every_kind(capsys):
    assert main(["plugins", "--json"]) == 0
    core = json.loads(capsys.readouterr().out)["plugins"][0]
    assert (core["package"], core["version"], core["problems"]) == ("qcore-ptq", metadata.version("qcore-ptq"), [])
    assert list(core["offers"]) == [
        "frontends",
        "readers",
        "formats",
        "metrics",
        "passes",
        "backends",
        "observers",
        "operators",
        "advisers",
        "recipes",
        "commands",
    ]
    assert "int8" in core["offers"]["recipes"]


def test_none_of_our_own_plugins_has_a_problem(capsys):
    assert main(["plugins", "--json"]) == 0
    plugins = json.loads(capsys.readouterr().out)["plugins"]
    assert [problem for p in plugins if p["package"].startswith("qcore-") for problem in p["problems"]] == []
