import io
import sys
import threading

from qcore import progress
from qcore.cli import heartbeat
from qcore.progress import Status


def spoken(seconds, left=None):
    log = heartbeat.Log()
    return [second for second in range(1, seconds) if log.line(second, Status("calibrate", left))]


def test_a_short_run_says_nothing_and_a_long_one_little(monkeypatch):
    monkeypatch.setattr(heartbeat, "QUIET_SECONDS", 10)
    assert spoken(9, left=5) == []
    assert spoken(35) == [10, 20, 30]
    assert len(spoken(3600)) < 30


def test_a_run_that_will_be_long_says_so_at_once(monkeypatch):
    monkeypatch.setattr(heartbeat, "QUIET_SECONDS", 10)
    assert spoken(9, left=600) == [1]


def test_the_status_has_the_stage_and_the_share_and_time_left_of_its_outermost_task(capsys):
    with progress.counting(), progress.working_on("tune (pass 2 of 3)"):
        assert progress.status() == Status("tune (pass 2 of 3)")
        with progress.bar(range(4), "blocks") as blocks, progress.bar(range(100), "steps"):
            blocks.update(1)
            blocks.start_t -= 100
            assert progress.status().text == "tune (pass 2 of 3): blocks 25%, about 5 min left"
    assert progress.status() is None
    assert capsys.readouterr().err == ""


class Stream(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_line = threading.Event()

    def write(self, text):
        self.has_line.set()
        return super().write(text)


def test_a_step_that_takes_long_is_logged_while_it_runs(monkeypatch):
    monkeypatch.setattr(heartbeat, "QUIET_SECONDS", 0)
    monkeypatch.setattr(heartbeat, "_BEAT_SECONDS", 0.001)
    monkeypatch.setattr(sys, "stderr", stream := Stream())
    with heartbeat.beating(), progress.working_on("calibrate"):
        assert stream.has_line.wait(60)
    assert " s] calibrate\n" in stream.getvalue()
