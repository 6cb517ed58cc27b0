import functools
import os
import re
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

import qcore

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _own_records(tmp_path_factory):
    """The records of exports stay out of the user's cache, and the Hub's models in it."""
    hub = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface").expanduser()
    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")), HF_HOME=str(hub)):
        yield


@pytest.fixture(autouse=True, scope="session")
def _skip_files_for_a_newer_runtime():
    """A test ends as skipped once it exports a file whose summary asks for a newer ONNX Runtime than is installed."""
    export = qcore.Result.export

    @functools.wraps(export)
    def checked(*arguments, **keywords):
        written = export(*arguments, **keywords)
        if needed := re.search(r"needs ONNX Runtime (\S+) or newer", " ".join(written.notes)):
            pytest.importorskip("onnxruntime", minversion=needed[1])
        return written

    with mock.patch.object(qcore.Result, "export", checked):
        yield
