import math
import os
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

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
def _no_heartbeat():
    """What a command writes to stderr must not depend on how busy the machine is."""
    with mock.patch("qcore.cli.heartbeat.QUIET_SECONDS", math.inf):
        yield
