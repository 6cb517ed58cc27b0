"""qcore beside its peers on public models, in one run. It rewrites the table in docs/benchmarks.md, and its chart.

nox -s benchmark [-- WORKLOAD…]
"""

import argparse
import json
import re
import sys
from pathlib import Path

import cost
import public
import scoring

#: The first of each is the quickest, and takes turns with qcore.
PEERS = {
    "resnet18": ["ort-minmax", "nncf", "aimet", "quark"],
    "resnet50": ["ort-minmax", "nncf", "aimet", "quark"],
    "distilbert-sst2": ["ort-dynamic", "nncf", "quark"],
    "minilm": ["ort-dynamic", "nncf", "quark"],
}
COLUMNS = {
    "agreement": ("Agreement, %", ".1f"),
    "sqnr_db": ("SQNR, dB", ".1f"),
    "speedup": ("Speed against float", ".2f"),
    "size_ratio": ("Smaller", ".2f"),
    "seconds": ("Seconds", ".0f"),
    "peak_mb": ("Peak MB", ",.0f"),
}
ROOT = Path(__file__).absolute().parents[1]


def measure(workload, options):
    folder = public.build(workload, options.folder.absolute())
    pythons = {"quark": options.quark_python.absolute()}
    tools = ["qcore", *PEERS[workload]]
    commands = [(tool, cost.command(tool, folder, pythons.get(tool, sys.executable))) for tool in tools]
    costs = cost.side_by_side(dict(commands[:2]), folder, options.rounds)
    costs |= cost.side_by_side(dict(commands[2:]), folder, 1)

    original, files = folder / "model.onnx", [folder / f"{tool}.onnx" for tool in tools]
    feeds = scoring.single_feeds(folder)
    expected = scoring.outputs(original, feeds)
    for tool, file, speedup in zip(tools, files, scoring.speedups(original, files, feeds[0]), strict=True):
        found = scoring.outputs(file, feeds, exact=tool != "qcore")
        row = {"workload": workload, "tool": tool} | scoring.accuracy(expected, found, embeddings=workload == "minilm")
        row |= {"speedup": speedup, "size_ratio": original.stat().st_size / file.stat().st_size} | costs[tool]
        print(json.dumps(row), flush=True)
        yield row


def table(rows):
    lines = [["Model", "Tool", *(title for title, _ in COLUMNS.values())], ["---"] * (2 + len(COLUMNS))]
    for row in rows:
        names = [row["workload"], "**qcore**"] if row["tool"] == "qcore" else ["", row["tool"]]
        lines.append([*names, *(format(row[key], style) for key, (_, style) in COLUMNS.items())])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chart(rows, path):
    from matplotlib.figure import Figure

    workloads, tools = (list(dict.fromkeys(row[key] for row in rows)) for key in ("workload", "tool"))
    figure, points = Figure(figsize=(2.4 * len(workloads), 3.2), layout="constrained"), {}
    for workload, axes in zip(
        workloads, figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0], strict=True
    ):
        own = [row for row in rows if row["workload"] == workload]
        for row in own:
            number = tools.index(row["tool"])
            style = {"marker": "*os^vDP"[number % 7], "color": f"C{number}", "s": 45 if number else 200}
            points[row["tool"]] = axes.scatter(row["speedup"], row["sqnr_db"], **style)
        axes.axvline(1, color="0.7", linewidth=0.8)
        axes.set(title=workload, xlabel="speed against float", xlim=(0, 1.15 * max(row["speedup"] for row in own)))
        axes.margins(y=0.1)
        axes.grid(axis="y", alpha=0.3)
    figure.axes[0].set_ylabel("SQNR, dB")
    figure.legend(points.values(), points, loc="outside lower center", ncols=len(points), frameon=False)
    figure.savefig(path, dpi=100)


def publish(rows, docs):
    page = docs / "benchmarks.md"
    before, after = re.split(r"(?s)(?<=<!-- table -->\n).*(?=<!-- end -->)", page.read_text(encoding="utf-8"))
    page.write_text(before + table(rows) + after, encoding="utf-8")
    chart(rows, docs / "peers.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"{', '.join(PEERS)}; only a run of all writes the docs")
    parser.add_argument("--rounds", type=int, default=3, help="of qcore and the quickest peer; the median counts")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/benchmark", help="for models, files and logs")
    parser.add_argument("--quark-python", type=Path, default=Path(sys.executable), help="of Quark's own environment")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(PEERS):
        parser.error(f"there is no workload {', '.join(unknown)}")
    measured = [row for name in arguments.workloads or PEERS for row in measure(name, arguments)]
    print(table(measured))
    if not arguments.workloads:
        publish(measured, ROOT / "docs")
