"""The CPU time and peak memory of a command, with the processes that it starts. It needs Linux or macOS."""

import json
import resource
import subprocess
import sys


def run(words, log):
    """Run a command in the folder of its log, as some tools leave files. Returns its exit status, and what it cost."""
    print(f"Running {log.parent.name}: {log.stem}", file=sys.stderr)
    # A process starts with its parent's peak memory as its own, so the parent must be a small one.
    with log.open("wb") as file:
        words = [sys.executable, __file__, *map(str, words)]
        return json.loads(subprocess.run(words, stdout=subprocess.PIPE, stderr=file, cwd=log.parent, check=True).stdout)


def quantize(tool, words, output, writes_into=None):
    """Run a quantizer, and give the cells for what it cost. If it fails, `output` does not exist afterwards.

    `writes_into` is the folder of a tool that names its file itself.
    """
    output.unlink(missing_ok=True)
    status, cells = run(words, log := output.with_suffix(".log"))
    if writes_into and (written := next(writes_into.rglob(f"*{output.suffix}"), None)):
        written.replace(output)
    if tool == "qcore" and status == 1 and output.exists():
        return cells | {"Note": 'its verdict is "failed"'}
    if status or not output.exists():
        output.unlink(missing_ok=True)
        return {"Note": f"no file: see {log}"}
    return cells


if __name__ == "__main__":
    status = subprocess.run(sys.argv[1:], stdout=sys.stderr, check=False).returncode
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps([status, {"CPU seconds": usage.ru_utime + usage.ru_stime, "Peak MB": peak_bytes / 1e6}]))
