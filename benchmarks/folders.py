"""Load the folders that qcore writes in the libraries that they are for, beside the original models.

qcore quantize sentence-transformers/all-MiniLM-L6-v2 --data sentences.txt -o minilm/
qcore quantize google/flan-t5-small --data sentences.txt -o flan-t5/
qcore quantize openai/whisper-tiny --data recordings/ -o whisper/
python benchmarks/folders.py --minilm minilm --flan-t5 flan-t5 --whisper whisper SPEECH.wav

It needs optimum-onnx, sentence-transformers and soundfile, but not qcore. The recording has 16 kHz.
"""

import argparse
import json

import soundfile
import transformers
from optimum.onnxruntime import ORTModelForSeq2SeqLM, ORTModelForSpeechSeq2Seq
from sentence_transformers import SentenceTransformer

PROMPTS = ["Translate to German: The house is wonderful.", "Answer the question: what colour is the sky?"]


def minilm(folder):
    original = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    quantized = SentenceTransformer(folder, backend="onnx")
    return {"cosines": original.similarity_pairwise(original.encode(PROMPTS), quantized.encode(PROMPTS)).tolist()}


def written(models, inputs, tokenizer):
    """What the original and the quantized model generate."""
    tokens = (model.generate(**inputs, max_new_tokens=200) for model in models)
    texts = (tokenizer.batch_decode(rows, skip_special_tokens=True) for rows in tokens)
    return dict(zip(("float", "quantized"), texts, strict=True))


def flan_t5(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    original = transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    return written([original, ORTModelForSeq2SeqLM.from_pretrained(folder)], inputs, tokenizer)


def whisper(folder, recording):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    original = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    sound, rate = soundfile.read(recording)
    inputs = processor(sound, sampling_rate=rate, return_tensors="pt")
    return written([original, ORTModelForSpeechSeq2Seq.from_pretrained(folder)], inputs, processor)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minilm", nargs=1, metavar="FOLDER")
    parser.add_argument("--flan-t5", nargs=1, metavar="FOLDER")
    parser.add_argument("--whisper", nargs=2, metavar=("FOLDER", "RECORDING"))
    arguments = vars(parser.parse_args())
    for check in (minilm, flan_t5, whisper):
        if given := arguments[check.__name__]:
            print(json.dumps({"model": check.__name__} | check(*given)), flush=True)
