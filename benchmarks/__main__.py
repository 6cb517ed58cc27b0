"""qcore beside its peers on public models. It prints a table, and keeps it with every file and log in --folder.

nox -s benchmark -- classifiers --photos imagenet/val
nox -s benchmark -- language-models --types Q4_K_M IQ3_XXS
"""

import argparse
import os
from pathlib import Path

import language
import mlx_folders
import networks

#: The format of each column that is a number.
COLUMNS = {
    "Top-1, %": ".2f",
    "Agreement, %": ".1f",
    "F1, %": ".1f",
    "Boxes": "d",
    "SQNR, dB": ".1f",
    "KL divergence": ".4f",
    "MB": ",.1f",
    "Speed against float": ".2f",
    "CPU seconds": ",.0f",
    "Peak MB": ",.0f",
}


def table(rows):
    titles = list(dict.fromkeys(title for row in rows for title in row))
    lines = [titles, ["---"] * len(titles)]
    for row in rows:
        lines.append([format(row[title], COLUMNS.get(title, "")) if title in row else "" for title in titles])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser("benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    suites = parser.add_subparsers(dest="suite", required=True)

    def add_suite(name, about, run, peers, samples):
        own = suites.add_parser(name, help=about, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
        own.set_defaults(run=run)
        own.add_argument("--peers", nargs="*", choices=peers, default=peers, help="the other tools to run")
        own.add_argument("--samples", type=count, default=samples, help="how many calibrate")
        own.add_argument("--threads", type=count, default=1, help="for quantizing; speed is measured on one")
        own.add_argument("--folder", type=Path, default=Path("build/benchmark"), help="for models, files and logs")
        return own

    for name, suite in networks.SUITES.items():
        own = add_suite(name, suite.about, networks.run, suite.peers, suite.samples)
        models = list(suite.models)
        own.add_argument("--models", nargs="+", choices=models, default=models, help="those to run")
        if suite.reads_photos:
            about = "your own photos; for top-1, in folders named by ImageNet's class numbers or WordNet IDs"
            own.add_argument("--photos", type=Path, help=about)

    def add_language_suite(name, about, module):
        own = add_suite(name, about, module.run, list(module.PEERS), 32)
        own.add_argument("--model", default=module.MODEL, help="a name on the Hugging Face Hub, or a folder")
        own.add_argument("--text", nargs=2, type=Path, metavar=("CALIBRATION", "EVALUATION"), help="your UTF-8 files")
        return own

    own = add_language_suite("language-models", "GGUF files in llama.cpp", language)
    own.add_argument("--recipes", nargs="+", default=["gguf"], help="qcore's, such as gguf-quick and gguf-best")
    own.add_argument("--types", nargs="+", type=str.upper, default=language.TYPES, help="as llama-quantize names them")
    own.add_argument("--auto-round-steps", type=count, default=100, help="for each block, at a batch of 1")

    own = add_language_suite("mlx", "folders for mlx-lm", mlx_folders)
    own.add_argument("--bits", type=int, choices=[2, 3, 4, 5, 6, 8], default=4, help="of each weight")
    return parser.parse_args()


def main():
    options = parse_arguments()
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", CI="true")  # the last is NNCF's switch
    os.environ.update(OMP_NUM_THREADS=str(options.threads), LLAMA_ARG_THREADS=str(options.threads))
    options.folder = options.folder.absolute() / options.suite
    options.folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for row in options.run(options):
        rows.append(row)
        (options.folder / "table.md").write_text(table(rows), encoding="utf-8")  # a long run may be stopped
    print(table(rows))
    if any(row.get("Note", "").startswith("no file") for row in rows):
        raise SystemExit("Not every tool wrote a file.")


if __name__ == "__main__":
    main()
