"""Models from the Hugging Face Hub: how each is exported, fed and scored."""

import shutil

import numpy as np
import samples
import scoring


def export(module, path, example, outputs, axes):
    import torch

    arguments = tuple(torch.from_numpy(np.concatenate([array, array])) for array in example.values())
    shapes = [dict(enumerate(axes))] * len(arguments)
    names = {"input_names": list(example), "output_names": outputs}
    torch.onnx.export(
        module.eval(), arguments, path, **names, dynamic_shapes=shapes, external_data=False, verbose=False
    )


class ImageClassifier:
    def __init__(self, repository):
        import timm

        self.module = timm.create_model(f"hf-hub:{repository}", pretrained=True)
        self.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(self.module))

    def samples(self, options):
        calibration, evaluation, self.labels = samples.photos(options.photos, options.samples)
        return calibration, evaluation

    def feed(self, photo):
        return {"input": self.transform(photo)[None].numpy()}

    def export(self, path, example):
        export(self.module, path, example, ["logits"], ["batch"])

    def result(self, outputs, feed):
        return outputs[0][0]

    def score(self, expected, found):
        top_1 = {"Top-1, %": 100 * np.mean(np.argmax(found, 1) == self.labels)} if self.labels else {}
        return top_1 | scoring.compare_logits(expected, found)


class Detector:
    """A detection transformer, on square photos."""

    SIDE, SURE = 320, 0.5

    def __init__(self, repository):
        from transformers import AutoImageProcessor

        self.repository = repository
        self.processor = AutoImageProcessor.from_pretrained(repository, size={"height": self.SIDE, "width": self.SIDE})

    def samples(self, options):
        return samples.photos(options.photos, options.samples)[:2]

    def feed(self, photo):
        return {"pixel_values": self.processor(photo, return_tensors="pt")["pixel_values"].numpy()}

    def export(self, path, example):
        from transformers import AutoModelForObjectDetection

        module = AutoModelForObjectDetection.from_pretrained(self.repository)
        module.register_forward_hook(lambda module, inputs, found: (found.logits, found.pred_boxes))
        export(module, path, example, ["logits", "pred_boxes"], ["batch"])

    def result(self, outputs, feed):
        """The classes and boxes of the sure detections. The last class means that there is no object."""
        (logits,), (boxes,) = outputs
        odds = np.exp(logits - logits.max(1, keepdims=True))
        scores = (odds / odds.sum(1, keepdims=True))[:, :-1]
        sure = scores.max(1) >= self.SURE
        return list(zip(scores.argmax(1)[sure], boxes[sure], strict=True))

    def score(self, expected, found):
        return scoring.compare_boxes(expected, found)


class TextClassifier:
    TOKENS, INPUTS = 64, ("input_ids", "attention_mask")

    def __init__(self, repository):
        from transformers import AutoTokenizer

        self.repository, self.tokenizer = repository, AutoTokenizer.from_pretrained(repository)

    def samples(self, options):
        return samples.sentences(options.samples)

    def feed(self, sentence):
        tokens = self.tokenizer([sentence], padding="max_length", truncation=True, max_length=self.TOKENS)
        return {name: np.int64(tokens[name]) for name in self.INPUTS}

    def export(self, path, example):
        from transformers import AutoModelForSequenceClassification

        module = AutoModelForSequenceClassification.from_pretrained(self.repository)
        export(module, path, example, ["logits"], ["batch", "tokens"])

    def result(self, outputs, feed):
        return outputs[0][0]

    def score(self, expected, found):
        return scoring.compare_logits(expected, found)


class SentenceEncoder(TextClassifier):
    """One that is published as ONNX."""

    INPUTS = ("input_ids", "attention_mask", "token_type_ids")

    def export(self, path, example):
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(self.repository, "onnx/model.onnx"), path)

    def result(self, outputs, feed):
        """The normalized mean of the real tokens."""
        total = feed["attention_mask"][0] @ outputs[0][0]
        return total / np.linalg.norm(total)

    def score(self, expected, found):
        return scoring.compare_embeddings(expected, found)
