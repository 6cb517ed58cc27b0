"""The reader: text, audio and images, through the model's own tokenizer or processor."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qcore import Graph, InputError, ReadRequest
from qcore_transformers import media, origin, text
from qcore_transformers.capture import feed_for
from qcore_transformers.pretrained import Medium, Pretrained, quiet

_ENDINGS = {
    "text": (".txt", ".jsonl"),
    "audio": (".wav", ".flac", ".mp3", ".ogg"),
    "images": (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff"),
}
#: How many samples are taken unless a number is asked for.
_SAMPLES = {"decoder": 64, "encoder": 256, "encoder-decoder": 64}
#: The longest clip, for a processor that has no length of its own.
_SECONDS = 10
#: The most tokens that a decoder behind an encoder writes for one sample.
_ANSWER_TOKENS = 64


def _files(path: Path, endings: tuple[str, ...]) -> list[Path]:
    files = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    return [file for file in files if file.suffix.casefold() in endings]


def is_raw(medium: Medium, source: object) -> float:
    """A folder with files of the model's medium; or a file of any, so as to say if it is the wrong one."""
    if not isinstance(source, str | os.PathLike):
        return 0.0
    path = Path(source).expanduser()
    return 0.8 if _files(path, _ENDINGS[medium] if path.is_dir() else sum(_ENDINGS.values(), ())) else 0.0


@dataclass(frozen=True)
class ProcessorReader:
    """Text, chats, audio or images for a model from transformers, through its own tokenizer or processor."""

    #: The most tokens in a sample. A decoder's text is cut into windows of this length.
    length: int = 512

    def __post_init__(self) -> None:
        if self.length < 2:
            raise InputError(f"the length must be at least 2 tokens, not {self.length}")

    def model(self, graph: Graph) -> Pretrained:
        return origin.model_of(graph, "text as data")

    def check(self, model: Pretrained, path: Path) -> None:
        """Refuse data that cannot serve, without the model's weights."""
        list(self._inputs(model, self._files(model, path), 1))

    def read(self, source: str | os.PathLike[str], request: ReadRequest) -> list[dict[str, Tensor]]:
        model = self.model(request.graph)
        if request.images:
            raise InputError(f'"{model}" has a processor of its own, so the options for images do not apply')
        request.sources += (files := self._files(model, Path(source).expanduser()))
        inputs = self._inputs(model, files, request.limit or _SAMPLES[model.task])
        if model.task == "encoder-decoder":
            inputs = _with_answers(model, inputs)
        return [feed_for(request.graph, given) for given in inputs]

    def _files(self, model: Pretrained, path: Path) -> list[Path]:
        if not path.exists():
            raise InputError(f'the data "{path}" does not exist')
        if not (files := _files(path, _ENDINGS[model.medium])):
            raise InputError(f'"{model}" takes {model.medium} ({", ".join(_ENDINGS[model.medium])}); "{path}" has none')
        return files

    def _inputs(self, model: Pretrained, files: list[Path], count: int) -> Iterator[Mapping[str, Tensor]]:
        """Each sample alone, so that none is padded."""
        if model.medium == "text":
            yield from self._texts(model, files, count)
        elif model.medium == "images":
            for file in text.evenly(files, count):
                yield model.processor(media.read_image(file), return_tensors="pt")
        else:
            rate, longest = model.processor.sampling_rate, getattr(model.processor, "chunk_length", _SECONDS)
            for clip in media.read_clips(files, rate, longest, count):
                yield model.processor(clip, sampling_rate=rate, return_tensors="pt")

    def _texts(self, model: Pretrained, files: list[Path], count: int) -> Iterator[Mapping[str, Tensor]]:
        documents, tokenizer = text.read_documents(files, by_line=model.task != "decoder"), model.tokenizer
        if not documents:
            raise InputError(f'the text "{files[0]}" is empty')
        enough = documents if model.task == "decoder" else documents[: text.FEWEST_TOKENS]
        if len(tokens := text.tokens_of(tokenizer, enough)) < text.FEWEST_TOKENS:
            raise InputError(
                f'"{files[0]}" is too little text: {len(tokens)} tokens, where {text.FEWEST_TOKENS} are the least, '
                "and tens of thousands are usual"
            )
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", self.length)
        length = min(self.length, positions, tokenizer.model_max_length)
        if model.task == "decoder":
            for window in text.evenly(text.windows(tokenizer, tokens, length), count):
                yield {"input_ids": torch.tensor([window])}
            return
        for document in text.evenly(documents, count):
            yield tokenizer(text.as_text(tokenizer, document), truncation=True, max_length=length, return_tensors="pt")


def _with_answers(model: Pretrained, inputs: Iterator[Mapping[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """What the float model writes for each sample is the input of its decoder."""
    module = model.module()
    longest = min(_ANSWER_TOKENS, getattr(model.config, "max_target_positions", _ANSWER_TOKENS * 2) // 2)
    settings: dict[str, Any] = {"max_new_tokens": longest, "do_sample": False, "num_beams": 1}
    for given in inputs:
        source = {name: tensor for name, tensor in given.items() if name != "token_type_ids"}
        with quiet():  # only the dict has Whisper's prompt, as well as what follows it
            answer = module.generate(**source, **settings, return_dict_in_generate=True).sequences
        yield source | {"decoder_input_ids": answer[:, :-1]}
