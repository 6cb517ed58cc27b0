"""The model card of a folder, ready to publish. It holds no sample and no path."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from huggingface_hub import ModelCardData

import qcore
from qcore.pipeline import Export, load_backend, parse_options, request_for
from qcore_transformers import origin
from qcore_transformers.credit import Credit
from qcore_transformers.reader import ProcessorReader

_COLUMNS = ("File", "MB", "Verdict", "KL divergence", "Same top choice", "Perplexity (float's)", "Measured")
#: The start of a table's row about a GGUF file.
_GGUF_ROW = re.compile(r"\| `([\w.-]+\.gguf)` \|")
#: A file's cells, by column.
_Cells = dict[str, str]


def model_card(result: qcore.Result, exports: Sequence[Export], earlier: str, library: str) -> str:
    credit = origin.credit_of(result.graph)
    title = _text(credit.name or result.graph.name or "A model")
    base = f"[{_text(credit.repository)}]({credit.address})" if credit.repository else "a local model"
    licence = _text(credit.licence.get("license_name") or credit.licence.get("license", ""))
    terms = f"Its licence, {licence}, holds for these files too." if licence else "Its card names no licence."
    heading = f"# {title}, quantized\n\nMade from {base} by qcore. {terms}\n"
    kept = list(_rows_left(earlier, exports)) if heading in earlier else []  # not those of another model
    commands = [line for line in earlier.splitlines() if kept and line.startswith("qcore quantize ")]
    command = shlex.join(_command(result, credit))
    files = [*(dict(zip(_COLUMNS, _cells(export), strict=True)) for export in exports), *kept]
    paragraphs = [
        f"---\n{_header(credit, library)}\n---",
        heading.rstrip(),
        "\n".join(["```sh", *(line for line in commands if line != command), command, "```"]),
        *_table(files),
        *_other_outputs(exports),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _header(credit: Credit, library: str) -> str:
    licences = credit.licence.get("license", "").split(", ")
    data: dict[str, Any] = {
        **credit.licence,
        "license": licences if len(licences) > 1 else licences[0],
        "base_model": credit.repository,
        "base_model_relation": credit.repository and "quantized",
        "language": credit.languages,
        "library_name": library,
        "pipeline_tag": credit.pipeline_tag,
        "tags": ["qcore"],
    }
    return str(ModelCardData(**{key: value for key, value in data.items() if value}).to_yaml())


def _command(result: qcore.Result, credit: Credit) -> Iterator[str]:
    """With placeholders for all paths."""
    model = "@".join(filter(None, [credit.repository or "MODEL", credit.commit]))
    yield from ("qcore", "quantize", model, "-o", "FOLDER/")
    if count := result.job.given.size if result.job else result.earlier.get("samples"):
        yield from ("--data", "SAMPLES", *_reader(result), "--samples", str(count))
    name, settings = parse_options(result.backend)
    if result.others:
        settings["type"] = "+".join(parse_options(part.backend)[1]["type"] for part in (result, *result.others))
    yield from ("--backend", _spelt(name, settings))
    yield from _recipe(result)


def _reader(result: qcore.Result) -> Iterator[str]:
    """A decoder's figures depend on the length of its windows."""
    if not (result.job and _is_decoder(result.graph)):
        return
    length = max(feed["input_ids"].shape[1] for feed in result.job.given)
    if length != ProcessorReader.length:
        yield from ("--reader", f"processor:length={length}")


def _is_decoder(graph: qcore.Graph) -> bool:
    with suppress(qcore.InputError):  # the model is not from transformers, or only its own code could tell
        return origin.model_of(graph, "a model card").task == "decoder"
    return False


def _recipe(result: qcore.Result) -> Iterator[str]:
    target = load_backend(result.backend or "onnxruntime", result.registry).target
    if (request := request_for(result.recipe, target, result.registry)) is None:
        yield from ("--recipe", "RECIPE.toml")
        return
    yield from ("--recipe", result.recipe.name)
    for name, settings in cast(list[tuple[str, Any]], request.passes):
        yield from ("--skip", name) if settings is None else ("--pass", _spelt(name, settings))
    for pattern in request.keep_float:
        yield from ("--keep-float", pattern)
    if request.min_sqnr is not None:
        yield from ("--min-sqnr", f"{request.min_sqnr:g}")
    for pattern, _, metric in (choice.partition("=") for choice in request.judge):
        yield from ("--judge", f"{pattern}={_spelt(*parse_options(metric))}")


def _spelt(name: str, settings: Mapping[str, Any]) -> str:
    """Of options, only numbers, switches and GGUF's types are shown. Any other may be a path."""
    shown = {
        key: value if key == "type" or re.fullmatch(r"(?i)true|false|[\d.e-]+", str(value)) else key.upper()
        for key, value in settings.items()
    }
    name = name if re.fullmatch(r"[\w-]+", name) else "FILE"
    return ":".join(filter(None, [name, ",".join(f"{key}={value}" for key, value in shown.items())]))


def _table(files: Sequence[_Cells]) -> Iterator[str]:
    """Without the columns that are empty for all files."""
    columns = [column for column in _COLUMNS if any(cells.get(column) for cells in files)]
    rows = [columns, ["---"] * len(columns), *([cells.get(column, "") for column in columns] for cells in files)]
    yield "\n".join(map(_row, rows))
    if "Verdict" in columns:
        yield "The figures compare each file with the float model, on samples from the `--data` of its command."


def _rows_left(earlier: str, exports: Sequence[Export]) -> Iterator[_Cells]:
    """Those of the files that earlier runs have left in the folder."""
    paths, lines = [export.path for export in exports], earlier.splitlines()
    columns = next((_split(line) for line in lines if line.startswith(_row(_COLUMNS[:1]))), [])
    for line in lines:
        if (found := _GGUF_ROW.match(line)) and (file := paths[0].parent / found[1]).is_file() and file not in paths:
            yield dict(zip(columns, _split(line), strict=False))


def _cells(export: Export) -> list[str]:
    report = export.report
    name, size = "This folder" if export.path.is_dir() else f"`{export.path.name}`", f"{export.size / 1e6:,.1f}"
    if not report.get("measured_on"):
        return [name, size, "", "", "", "", "No"]
    logits: Mapping[str, Any] = next(filter(_is_logits, report["outputs"]), {})
    where = f"In {report['runtime']}" if report["runtime"] else "Only simulated"
    return [
        name,
        size,
        report["verdict"],
        f"{logits['error']:.3g}" if logits.get("error") is not None else "",
        f"{logits['top1_agreement']:.1%}" if logits else "",
        f"{logits['perplexity']:.2f} ({logits['float_perplexity']:.2f})" if "perplexity" in logits else "",
        f"{where}, on {report['measured_samples']} {'untouched' if report['untouched'] else 'calibration'} samples",
    ]


def _is_logits(output: Mapping[str, Any]) -> bool:
    return "top1_agreement" in output


def _other_outputs(exports: Sequence[Export]) -> Iterator[str]:
    for export in exports:
        file = "" if export.path.is_dir() else f"`{export.path.name}`, "
        for output in export.report.get("outputs", ()):
            if output.get("text") and output.get("metric") != "none" and not _is_logits(output):
                yield f"- {file}{_text(output['name'])}: {_text(output['text'])}"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _split(row: str) -> list[str]:
    return [cell.strip() for cell in row.split("|")[1:-1]]


def _text(words: str) -> str:
    """On one line, and with no meaning in Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]<>|&#!~])", r"\\\1", " ".join(words.split()))
