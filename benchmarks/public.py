"""Workloads that any clone can fetch. Each is a folder with model.onnx, calibration.npz and evaluation.npz.

The models come from the Hugging Face Hub. The images are crops of the public-domain and CC0 photographs that come with
scikit-image, and the texts are sentences of Python's own documentation. Neither has labels.
"""

import re
import shutil
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

SAMPLES, SIDE, TOKENS = 256, 224, 64
#: No photograph serves both purposes.
PHOTOS = {
    "calibration": ["astronaut", "coffee", "immunohistochemistry", "hubble_deep_field", "brick", "camera", "grass"],
    "evaluation": ["chelsea", "rocket", "retina", "gravel", "coins", "clock"],
}
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def crops(purpose):
    import skimage.data
    from PIL import Image

    photos = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in PHOTOS[purpose]]
    random, found = np.random.default_rng(0), []
    for photo in random.choice(np.arange(len(photos)), SAMPLES):
        width, height = photos[photo].size
        side = random.uniform(0.4, 1) * min(width, height)
        left, top = random.uniform(0, width - side), random.uniform(0, height - side)
        crop = photos[photo].resize((SIDE, SIDE), Image.BILINEAR, (left, top, left + side, top + side))
        found.append(((np.float32(crop) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1))
    return {"input": np.stack(found)}


def tokens(repository, names, purpose):
    from transformers import AutoTokenizer

    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,;'’-]{40,250}\.", text)))
    chosen = np.random.default_rng(0).permutation(sentences)[purpose == "evaluation" :: 2][:SAMPLES]
    tokenizer = AutoTokenizer.from_pretrained(repository)
    encoded = tokenizer(chosen.tolist(), padding="max_length", truncation=True, max_length=TOKENS, return_tensors="np")
    return {name: encoded[name].astype(np.int64) for name in names}


def export(module, path, samples, axes):
    import torch

    example = tuple(torch.from_numpy(array[:2]) for array in samples.values())
    shapes = [dict(enumerate(axes))] * len(example)
    torch.onnx.export(
        module.eval(), example, path, input_names=list(samples), dynamic_shapes=shapes, external_data=False
    )


def image_classifier(repository, path):
    import timm

    export(timm.create_model(f"hf-hub:{repository}", pretrained=True), path, crops("calibration"), ["batch"])
    return crops


def text_classifier(repository, path):
    from transformers import AutoModelForSequenceClassification

    samples = partial(tokens, repository, ["input_ids", "attention_mask"])
    module = AutoModelForSequenceClassification.from_pretrained(repository)
    export(module, path, samples("calibration"), ["batch", "tokens"])
    return samples


def published_encoder(repository, path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, "onnx/model.onnx"), path)
    return partial(tokens, repository, ["input_ids", "attention_mask", "token_type_ids"])


#: Each writes its model, and returns the function that gives its samples.
WORKLOADS = {
    "resnet18": partial(image_classifier, "timm/resnet18.a1_in1k"),
    "resnet50": partial(image_classifier, "timm/resnet50.a1_in1k"),
    "distilbert-sst2": partial(text_classifier, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "minilm": partial(published_encoder, "Xenova/all-MiniLM-L6-v2"),
}


def build(name, root):
    """The workload's folder, which is written once."""
    folder = Path(root, name)
    if not (folder / "evaluation.npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        samples = WORKLOADS[name](folder / "model.onnx")
        for purpose in ("calibration", "evaluation"):
            np.savez(folder / f"{purpose}.npz", **samples(purpose))
    return folder
