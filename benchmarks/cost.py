"""The time and memory of qcore and of one peer, in turns, on a folder with model.onnx and calibration.npz.

python benchmarks/cost.py FOLDER ort-minmax [FLAGS FOR QCORE…]
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

RIVALS = Path(__file__).with_name("rivals.py").absolute()


def command(tool, folder, python=sys.executable, flags=()):
    """It writes TOOL.onnx into the folder."""
    if tool != "qcore":
        return [python, RIVALS, tool, folder]
    files = [folder / "model.onnx", "--data", folder / "calibration.npz", "-o", folder / "qcore.onnx"]
    return [python, "-m", "qcore", "quantize", *files, *flags]


def _run(words, log):
    with log.open("w") as file:
        start = time.perf_counter()
        # Some peers leave files in the folder that they run in.
        _, status, usage = os.wait4(subprocess.Popen(words, stdout=file, stderr=file, cwd=log.parent).pid, 0)
    if status:
        raise RuntimeError(f'{log.stem} failed; see "{log}"')
    return {"seconds": time.perf_counter() - start, "peak_mb": usage.ru_maxrss / 1024}


def side_by_side(commands, folder, rounds):
    """For each command the median seconds and peak memory of its whole process."""
    # A process starts with its parent's peak memory as its own, so the parent must be a small one.
    with multiprocessing.get_context("spawn").Pool(1) as small:
        turns = [
            {tool: small.apply(_run, (words, folder / f"{tool}.log")) for tool, words in commands.items()}
            for _ in range(rounds)
        ]
    return {
        tool: {key: round(statistics.median(turn[tool][key] for turn in turns), 1) for key in ("seconds", "peak_mb")}
        for tool in commands
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("peer")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, own = parser.parse_known_args()
    given = arguments.folder.absolute()
    both = {tool: command(tool, given, flags=own) for tool in ("qcore", arguments.peer)}
    ours, theirs = side_by_side(both, given, arguments.rounds).values()
    for key in ours:
        print(f"{given.name}, {key}: {ours[key]} against {theirs[key]}, a ratio of {ours[key] / theirs[key]:.2f}")
