"""GGUF files beside those of `llama-quantize` with an importance matrix, and of AutoRound.

Every tool is given the same text, and as many windows of it. The score is `llama-perplexity`'s, on another text.
"""

import json
import re
import shutil
import sys
from functools import partial
from itertools import cycle
from pathlib import Path

import meter
import samples

#: Its widths are multiples of 256, without which the K and IQ types fall back to wider ones.
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TYPES = ["IQ2_M", "Q2_K", "IQ3_XXS", "IQ3_M", "Q4_K_M"]
WINDOW, EVALUATION_WINDOWS = 512, 16
#: AutoRound drops a text that is shorter than a window. So many characters are longer.
CHARACTERS = 3000
QCORE = [sys.executable, "-m", "qcore", "quantize"]


def llama(program, log, *arguments):
    """Run one of llama.cpp's programs. Returns what it cost."""
    status, cost = meter.run([f"llama-{program}", *arguments], log)
    if status:
        raise SystemExit(f'llama-{program} failed; see "{log}"')
    return cost


def qcore_command(model, folder, options):
    data = ["--data", folder / "calibration.txt", "--samples", options.samples]
    return [*QCORE, model, *data, "--reader", f"processor:length={WINDOW}"]


def qcore(recipe, model, folder, options):
    """Like each peer, it yields every file's type, its path, and what it cost."""
    for kind in options.types:
        output = folder / f"qcore-{recipe}-{kind}.gguf"
        words = [*qcore_command(model, folder, options), "--recipe", recipe, "--backend", f"gguf:type={kind}"]
        yield kind, output, meter.quantize("qcore", [*words, "-o", output], output)


def llama_quantize(model, folder, options):
    """The importance matrix is made once, and its cost counts for each file."""
    source, matrix = folder / "float.gguf", folder / "imatrix.gguf"
    text = ["-f", folder / "calibration.txt", "-c", WINDOW, "--chunks", options.samples]
    shared = llama("imatrix", folder / "imatrix.log", "-m", source, *text, "--no-ppl", "-o", matrix)
    for kind in options.types:
        output = folder / f"llama-quantize-{kind}.gguf"
        words = ["llama-quantize", "--imatrix", matrix, source, output, kind, options.threads]
        cost = meter.quantize("llama-quantize", words, output)
        if output.exists():
            cost["CPU seconds"] += shared["CPU seconds"]
            cost["Peak MB"] = max(cost["Peak MB"], shared["Peak MB"])
        yield kind, output, cost


def auto_round(model, folder, options):
    """It has no IQ types. Its nearest to Q2_K is Q2_K_MIXED, which for a dense model it turns into Q2_K_S."""
    text = (folder / "calibration.txt").read_text(encoding="utf-8")
    pieces = (text[start : start + CHARACTERS] for start in range(0, len(text), CHARACTERS))
    (folder / "calibration.jsonl").write_text("".join(json.dumps({"text": piece}) + "\n" for piece in pieces), "ascii")
    flags = f"--dataset ./calibration.jsonl --nsamples {options.samples} --seqlen {WINDOW} --batch_size 1 "
    flags += f"--iters {options.auto_round_steps} --enable_alg_ext "
    flags += "--device_map cpu --disable_torch_compile --disable_amp --model_dtype fp32"
    for kind in ("Q2_K_MIXED" if kind == "Q2_K" else kind for kind in options.types if not kind.startswith("IQ")):
        output, scratch = folder / f"auto-round-{kind}.gguf", folder / "auto-round"
        shutil.rmtree(scratch, ignore_errors=True)
        scheme = ["--scheme", f"GGUF:{kind}", "--format", f"gguf:{kind.lower()}", "--output_dir", scratch]
        words = [sys.executable, "-m", "auto_round", "--model", model, *scheme, *flags.split()]
        yield kind, output, meter.quantize("auto-round", words, output, writes_into=scratch)


PEERS = {"llama-quantize": llama_quantize, "auto-round": auto_round}


def prepare_texts(options):
    """Returns the model's name or whole path, and a folder for its files that has both texts."""
    model = Path(options.model).resolve() if Path(options.model).exists() else options.model
    (folder := options.folder / Path(model).name).mkdir(exist_ok=True)
    try:
        texts = [file.read_text(encoding="utf-8-sig") for file in options.text] if options.text else samples.texts()
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"a file of --text cannot be read: {error}") from error
    for name, text in zip(("calibration.txt", "evaluation.txt"), texts, strict=True):
        (folder / name).write_text(text, encoding="utf-8")
    return model, folder


def prepare_logits(model, folder, options):
    """Write the float file, and its logits. Returns the flags that compare another file with those."""
    source = folder / "float.gguf"
    meter.quantize("qcore", [*QCORE, model, "--recipe", "float", "--backend", "gguf:type=F16", "-o", source], source)
    if not source.exists():
        raise SystemExit(f'the float model could not be converted; see "{source.with_suffix(".log")}"')
    flags = ["--kl-divergence-base", folder / "float.logits", "-c", WINDOW, "-b", WINDOW]
    text = ["-f", folder / "evaluation.txt", "--chunks", min(EVALUATION_WINDOWS, options.samples)]
    llama("perplexity", folder / "logits.log", "-m", source, *text, *flags)
    return flags


def score(file, flags):
    llama("perplexity", log := file.with_suffix(".kl.log"), "-m", file, "--kl-divergence", *flags)
    printed = log.read_text(encoding="utf-8", errors="replace")
    kl, same = (float(re.search(rf"{label} *: *(\S+)", printed)[1]) for label in ("Mean +KLD", "Same top p"))
    return {"MB": file.stat().st_size / 1e6, "KL divergence": kl, "Agreement, %": same}


def chart(rows, title, path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for tool, marker in zip(dict.fromkeys(row["Tool"] for row in rows), cycle("os^vD"), strict=False):
        points = sorted((row["MB"], row["KL divergence"], row["Type"]) for row in rows if row["Tool"] == tool)
        sizes, divergences, _ = zip(*points, strict=True)
        axes.plot(sizes, divergences, marker=marker, label=tool)
        for size, divergence, kind in points:
            axes.annotate(kind, (size, divergence), xytext=(4, 4), textcoords="offset points", fontsize=7)
    axes.set(title=title, xlabel="file size, MB", ylabel="KL divergence from float (lower is better)", yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.margins(0.1)
    axes.grid(which="both", alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def run(options):
    if not all(shutil.which(f"llama-{program}") for program in ("perplexity", "imatrix", "quantize")):
        raise SystemExit('llama.cpp\'s programs are not on PATH: "conda install -c conda-forge llama.cpp"')
    model, folder = prepare_texts(options)
    flags, scored = prepare_logits(model, folder, options), []
    tools = {f"qcore {recipe}": partial(qcore, recipe) for recipe in options.recipes}
    tools |= {name: PEERS[name] for name in options.peers}
    for tool, quantize in tools.items():
        for kind, file, cost in quantize(model, folder, options):
            row = {"Tool": tool, "Type": kind}
            if file.exists():
                row |= score(file, flags)
                scored.append(row)
                chart(scored, folder.name, options.folder / "kl.png")
            yield row | cost
