import pytest
import torch

import qcore
from qcore import InputError
from qcore.onnx import Session
from qcore.testing import sqnr


@pytest.mark.parametrize("name", ["clip", pytest.param("siglip", marks=pytest.mark.slow)])
def test_each_tower_is_a_file_that_embeds_as_transformers_does(zoo, tmp_path, name):
    export = qcore.quantize(zoo.graph(name), zoo.samples(name, 8), "w8", "onnx-folder").export(tmp_path / "out")
    assert (export.verdict, export.report["measured_on"]) == ("passed", "file")
    assert [output["metric"] for output in export.report["outputs"]] == ["embedding", "embedding"]

    padding = {"padding": "max_length", "max_length": 32} if name == "siglip" else {"padding": True}
    text = zoo.tokenizer("bert_embedding")(["the small model", "a row", "river"], return_tensors="pt", **padding)
    text = {key: text[key] for key in ("input_ids", "attention_mask")[: 1 if name == "siglip" else 2]}
    pixels = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    module, (reads, sees) = zoo.module(name), (Session(export.path / f"{p}_model.onnx") for p in ("text", "vision"))
    assert sqnr(module.get_text_features(**text).pooler_output, reads.run(text)["text_embeds"]) > 30
    assert (
        sqnr(module.get_image_features(pixels).pooler_output, sees.run({"pixel_values": pixels})["image_embeds"]) > 30
    )
    if name == "siglip":
        assert {feed["input_ids"].shape[1] for feed in zoo.samples(name)} == {32}


@pytest.mark.parametrize("other", ["vit", "bert"])
def test_data_of_one_medium_is_refused(zoo, other):
    with pytest.raises(InputError, match="takes images and text; give a folder with both"):
        qcore.quantize(zoo.folder("clip"), zoo.data(other))
