"""A chat model's `float` and `w4` folders in ONNX Runtime GenAI. It prints a row of JSON for each folder.

qcore quantize HuggingFaceTB/SmolLM2-135M-Instruct --recipe float -o float/
qcore quantize HuggingFaceTB/SmolLM2-135M-Instruct --recipe w4 --data calibration.txt --samples 16 -o w4/
python benchmarks/decoder.py float w4      (needs onnxruntime-genai alone)

Each folder runs in a process of its own, on one thread, so that the peak memory is its own.
"""

import json
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import onnxruntime_genai as genai

QUESTION, TOKENS, ROUNDS = "Why is the sky blue?", 64, 5


def answer(model, prompt):
    """The tokens that follow the prompt, and how many came in a second."""
    settings = genai.GeneratorParams(model)
    length = len(prompt) + TOKENS
    settings.set_search_options(do_sample=False, min_length=length, max_length=length)
    generator = genai.Generator(model, settings)
    generator.append_tokens(prompt)
    start = time.process_time()
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0)[len(prompt) :].copy(), TOKENS / (time.process_time() - start)


def measure(folder):
    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}))
    model = genai.Model(config)
    tokenizer = genai.Tokenizer(model)
    messages = json.dumps([{"role": "user", "content": QUESTION}])
    prompt = tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True))
    answers, speeds = zip(*(answer(model, prompt) for _ in range(ROUNDS)), strict=True)
    return {
        "folder": folder,
        "tokens_a_second": round(statistics.median(speeds), 1),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "text": tokenizer.decode(answers[0]),
    }


if __name__ == "__main__":
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for row in pool.map(measure, sys.argv[1:]):
            print(json.dumps(row), flush=True)
