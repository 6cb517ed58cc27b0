"""The plugins of a release, as they stood then, work on today's core."""

import io
import os
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def test_the_plugins_of_0893d07_do_their_main_jobs(tmp_path):
    command = ["git", "archive", "--format=zip", "0893d07", "plugins"]
    archive = subprocess.run(command, cwd=HERE.parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip("this clone's history does not reach the release")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(tmp_path)
    folders = sorted((tmp_path / "plugins").iterdir())
    if not all(find_spec(folder.name) for folder in folders):  # their entry points come from today's packages
        pytest.skip("not every plugin is installed")
    path = os.pathsep.join([*map(str, folders), os.environ.get("PYTHONPATH", "")])
    script = [sys.executable, HERE / "use_plugins.py", tmp_path / "plugins"]
    done = subprocess.run(script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
