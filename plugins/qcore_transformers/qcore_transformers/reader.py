"""The reader: text, audio and images, through the model's own tokenizer or processor."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qcore import Graph, InputError, ReadRequest
from qcore.data import (
    AUDIO,
    CSV,
    IMAGES,
    TEXT,
    CsvLayout,
    audio_length,
    count_files,
    list_files,
    read_audio,
    read_images,
)
from qcore.errors import listing
from qcore_transformers import origin, text
from qcore_transformers.capture import feed_for
from qcore_transformers.pretrained import Medium, Pretrained, has_two_towers, quiet

Inputs = Mapping[str, Tensor]

_FILES = {"text": TEXT, "audio": AUDIO, "images": IMAGES}
_IMAGES_AND_TEXT = re.compile(f"{IMAGES.pattern}|{TEXT.pattern}", re.IGNORECASE)
_EXAMPLES = {"text": ".txt, .jsonl, .csv", "audio": "such as .wav", "images": "such as .jpg"}
#: How many samples are taken unless a number is asked for.
_SAMPLES = {"decoder": 64, "encoder": 256, "encoder-decoder": 64}
#: Of those, a decoder takes only enough for this many tokens for each of its hidden features, and for this many in all.
_TOKENS_PER_FEATURE, _FEWEST_TOKENS = 16, 16384
#: Below 4 bits most of the gain comes from regressions, which need more rows than rounding does.
_MORE_BELOW_4_BITS = 1.5
#: The longest clip, for a processor that has no length of its own.
_SECONDS = 10
#: Little audio is cut into shorter clips, so that some are left to check on, but not into shorter ones than this.
_FEWEST_CLIPS, _SHORTEST_SECONDS = 8, 5
#: The most tokens that a decoder behind an encoder writes for one sample.
_ANSWER_TOKENS = 64


def is_raw(medium: Medium, source: object) -> float:
    """A folder with files of the model's medium; or a file of any, so as to say if it is the wrong one."""
    if not isinstance(source, str | os.PathLike):
        return 0.0
    kinds = [_FILES[medium]] if Path(source).expanduser().is_dir() else _FILES.values()
    if any(count_files(source, kind) for kind in kinds):
        return 0.8
    # Just surer than the reader of numbers: a table beside other files is more likely to hold their labels.
    return 0.15 if medium == "text" and count_files(source, CSV) else 0.0


@dataclass(frozen=True)
class ProcessorReader(CsvLayout):
    """Text, chats, audio or images for a model from transformers, through its own tokenizer or processor.

    Of a long text, a seeded sample of 8 million characters is kept, so memory does not grow with the file. One `.jsonl`
    line may have 32 million characters. The summary warns of a text that is a few lines over and over.

    Of a .csv or .tsv file, the column `text` is read, with `text_pair` if there is one. In a folder, tables are read
    only if it has no other text.
    """

    #: The most tokens in a sample. A decoder's text is cut into windows of this length, or shorter to make 8.
    length: int = 512
    #: The column of a table that holds the text, or the two of a pair.
    columns: tuple[str, ...] = ()

    name = "processor"
    layout_advice = "if need be, give --reader processor: with skip=LINES for a title, or delimiter=CHARACTER"

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.columns) > 2:
            raise InputError(f"a text has one column, and a pair two; not {listing(self.columns)}")
        if self.length < 2:
            raise InputError(f"the length must be at least 2 tokens, not {self.length}")

    def model(self, graph: Graph) -> Pretrained:
        return origin.model_of(graph, "text as data")

    def check(self, model: Pretrained, path: Path) -> None:
        """Refuse data that cannot serve, without the model's weights. A table may need options, which come later."""
        files = self._files(model, path, [])
        if not CSV.fullmatch(files[0].name):
            list(self._inputs(model, files, 1, ReadRequest(Graph())))

    def read(self, source: str | os.PathLike[str], request: ReadRequest) -> list[dict[str, Tensor]]:
        model = self.model(request.graph)
        if request.images:
            raise InputError(
                f'"{model}" has a processor of its own, so leave out the options for images, such as --mean and --std'
            )
        request.sources += (files := self._files(model, Path(source).expanduser(), request.notes))
        inputs = self._inputs(model, files, request.limit or self._usual_count(model, request.weight_bits), request)
        if model.task == "encoder-decoder":
            inputs = _with_answers(model, inputs)
        return [feed_for(request.graph, given) for given in inputs]

    def _usual_count(self, model: Pretrained, bits: int) -> int:
        """A narrow decoder has smaller Hessians to estimate, so less text serves it as well."""
        most, width = _SAMPLES[model.task], getattr(model.config.get_text_config(), "hidden_size", None)
        if model.task != "decoder" or not width:
            return most
        count = min(math.ceil(max(_TOKENS_PER_FEATURE * int(width), _FEWEST_TOKENS) / self.length), most)
        return count if bits >= 4 else math.ceil(count * _MORE_BELOW_4_BITS)

    def _files(self, model: Pretrained, path: Path, notes: list[str]) -> list[Path]:
        if has_two_towers(model.architecture):
            if path.exists() and not (count_files(path, IMAGES) and count_files(path, TEXT)):
                raise InputError(
                    f'"{model}" takes images and text; give a folder with both, such as photos and a .txt file with '
                    f'one caption on each line, in place of "{path}"'
                )
            return list_files(path, _IMAGES_AND_TEXT, notes)
        if model.medium == "text" and count_files(path, CSV) and not count_files(path, TEXT):
            return list_files(path, CSV, notes)
        if path.exists() and not count_files(path, _FILES[model.medium]):
            raise InputError(f'"{model}" takes {model.medium} ({_EXAMPLES[model.medium]}); "{path}" has none')
        return list_files(path, _FILES[model.medium], notes)

    def _inputs(self, model: Pretrained, files: list[Path], count: int, request: ReadRequest) -> Iterator[Inputs]:
        """Each sample alone, so that none is padded."""
        if has_two_towers(model.architecture):
            yield from self._pairs(model, files, count, request)
        elif model.medium == "text":
            yield from self._texts(model, files, count, request.warnings)
        elif model.medium == "images":
            yield from _images(model, files, count, request.notes)
        else:
            rate, longest = model.processor.sampling_rate, getattr(model.processor, "chunk_length", _SECONDS)
            for file, start, frames in _clips(files, longest, count):
                waveform, _ = read_audio(file, 1, rate, start, frames)
                yield model.processor(waveform[:, 0], sampling_rate=rate, return_tensors="pt")

    def _pairs(self, model: Pretrained, files: list[Path], count: int, request: ReadRequest) -> Iterator[Inputs]:
        """Any text serves with any image, as the towers never meet. None is used twice, to keep the proof apart."""
        pictures = [file for file in files if IMAGES.fullmatch(file.name)]
        captions, most = [file for file in files if TEXT.fullmatch(file.name)], min(count, len(pictures))
        texts = list(self._texts(model, captions, most, request.warnings))
        if len(texts) < most:
            request.notes.append(f"read only {len(texts)} images, as there are no more lines of text")
        for tokens, image in zip(texts, _images(model, pictures, len(texts), request.notes), strict=False):
            yield {**tokens, **image}

    def _table_texts(self, file: Path) -> Iterator[text.Document]:
        names, rows = self.table(file)
        places = {name.casefold(): place for place, name in enumerate(names)}
        columns = self.columns or (("text", "text_pair") if "text_pair" in places else ("text",))
        if names and (absent := [column for column in columns if column.casefold() not in places]):
            raise InputError(
                f'"{file}" has no column "{absent[0]}", only {listing(names, 12)}; '
                "name the one with the text, as in --reader processor:columns=NAME, or give skip=LINES for a title"
            )
        for _, cells in rows:
            first, *second = (cells[places[column.casefold()]] for column in columns)
            yield (first, second[0]) if any(second) else first

    def _texts(self, model: Pretrained, files: list[Path], count: int, warnings: list[str]) -> Iterator[Inputs]:
        documents = text.read_documents(files, by_line=model.task != "decoder", rows=self._table_texts)
        tokenizer = model.tokenizer
        if not documents:
            raise InputError(f'the text "{files[0]}" is empty')
        enough = documents if model.task == "decoder" else documents[: text.FEWEST_TOKENS]
        if len(tokens := text.tokens_of(tokenizer, enough)) < text.FEWEST_TOKENS:
            raise InputError(
                f'"{files[0]}" is too little text: {len(tokens)} tokens, where {text.FEWEST_TOKENS} are the least, '
                "and tens of thousands are usual"
            )
        if warning := text.repetition(documents):
            warnings.append(warning)
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", self.length)
        length = min(self.length, positions, tokenizer.model_max_length)
        if model.task == "decoder":
            for window in text.evenly(text.windows(tokenizer, tokens, length), count):
                yield {"input_ids": torch.tensor([window])}
            return
        # Such a tower, as SigLIP's, has learnt to read its embedding from the last of the padding.
        is_padded = has_two_towers(model.architecture) and "attention_mask" not in tokenizer.model_input_names
        padding = "max_length" if is_padded else False
        for document in text.evenly(documents, count):
            texts = document if isinstance(document, tuple) else [text.as_text(tokenizer, document)]
            yield tokenizer(*texts, truncation=True, padding=padding, max_length=length, return_tensors="pt")


def _images(model: Pretrained, files: list[Path], count: int, notes: list[str]) -> Iterator[Inputs]:
    notes.append("images: prepared by the model's own processor")
    for _, image in read_images(files, count, notes):
        yield model.processor(image.convert("RGB"), return_tensors="pt")


def _clips(files: list[Path], longest: float, count: int) -> list[tuple[Path, int, int]]:
    """At most `count` clips of up to `longest` seconds, each as its file, its first frame and its length."""
    lengths = {file: audio_length(file) for file in text.evenly(files, count)}
    total = sum(frames / rate for frames, rate in lengths.values())
    seconds = min(longest, max(total / _FEWEST_CLIPS, _SHORTEST_SECONDS))
    clips = []
    for file, (frames, rate) in lengths.items():
        parts = max(1, math.ceil(frames / rate / seconds))
        clips += [(file, part * (frames // parts), frames // parts) for part in range(parts)]
    return text.evenly(clips, count)


def _with_answers(model: Pretrained, inputs: Iterator[Inputs]) -> Iterator[dict[str, Tensor]]:
    """What the float model writes for each sample is the input of its decoder."""
    module = model.module()
    longest = min(_ANSWER_TOKENS, getattr(model.config, "max_target_positions", _ANSWER_TOKENS * 2) // 2)
    settings: dict[str, Any] = {"max_new_tokens": longest, "do_sample": False, "num_beams": 1}
    for given in inputs:
        source = {name: tensor for name, tensor in given.items() if name != "token_type_ids"}
        with quiet():  # only the dict has Whisper's prompt, as well as what follows it
            answer = module.generate(**source, **settings, return_dict_in_generate=True).sequences
        yield source | {"decoder_input_ids": answer[:, :-1]}
