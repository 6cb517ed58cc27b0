import copy
import json
import os
import random
import shutil
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
import soundfile
import tokenizers
import torch
import transformers
from PIL import Image
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import qcore
from qcore_transformers.capture import feed_for

WORDS = (
    "the a small large model weight row block scale of and to in is was reads writes holds 12 345 2024 café naïve "
    "Paris river Stone, stone. it's don't (round) x=1; über 東京"
)
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 1}
DECODER = SMALL | {"num_key_value_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.1}
GEMMA = DECODER | {"head_dim": 32, "sliding_window": 8, "query_pre_attn_scalar": 20}
LONG = {"original_max_position_embeddings": 32, "rope_theta": 100.0}
LLAMA3 = LONG | {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1, "high_freq_factor": 4}
FACTORS = {"short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [2.0, 3.0, 5.0, 9.0]}
LONGROPE = LONG | FACTORS | {"rope_type": "longrope", "factor": 2.0}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
#: The tokenizer and the config of each tiny decoder.
DECODERS = {
    "llama": (
        "bytes",
        DECODER | {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 2, "initializer_range": 0.05}
        | {"tie_word_embeddings": True, "rope_parameters": LLAMA3},
    ),
    "mistral": ("pieces", DECODER | {"head_dim": 32, "sliding_window": 60}),
    "qwen2": ("bytes", DECODER | {"rope_parameters": LONG | {"rope_type": "yarn", "factor": 2.0}}),
    "qwen3": ("bytes", DECODER | {"head_dim": 32}),
    "gemma": ("pieces", DECODER | {"head_dim": 32}),
    "gemma2": ("pieces", GEMMA | CAPS | {"num_hidden_layers": 2}),
    "gemma3_text": ("pieces", GEMMA | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}),
    "phi3": (
        "pieces",
        DECODER | {"original_max_position_embeddings": 32, "partial_rotary_factor": 0.5, "rope_parameters": LONGROPE},
    ),
    "gpt2": (
        "bytes", {"n_embd": 64, "n_head": 4, "n_layer": 1, "n_positions": 64, "n_ctx": 64, "initializer_range": 0.1}
    ),
}  # fmt: skip
TWO, FOUR = DECODER | {"num_hidden_layers": 2}, DECODER | {"num_hidden_layers": 4}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GRANITE = {"embedding_multiplier": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 2.0}
YARN = LONG | {"rope_type": "yarn", "factor": 2.0}
MINISTRAL = YARN | {"beta_fast": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "head_dim": 32}
DELTA_NET = TWO | {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2, "head_dim": 32}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NET |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
DELTA_NET |= {"rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}}
GEMMA4 = FOUR | WINDOWS | {"layer_types": WINDOWS["layer_types"] * 2, "global_head_dim": 64}
#: As the small models have it, and as the large ones do.
GEMMA4_SMALL = GEMMA4 | {"vocab_size_per_layer_input": 384, "hidden_size_per_layer_input": 32}
GEMMA4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0}
GEMMA4_LARGE = GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_LARGE |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_LARGE |= {"head_dim": 8, "global_head_dim": 16}  # it does not scale attention, so wide random heads are chaotic
#: More decoders, for the backends that need no traced graph.
UNTRACED = {
    "smollm3": ("bytes", FOUR),
    "granite": ("bytes", DECODER | GRANITE),
    "olmo2": ("bytes", DECODER),
    "ministral3": ("bytes", DECODER | {"head_dim": 32, "rope_parameters": MINISTRAL}),
    "mixtral": ("pieces", DECODER | EXPERTS),
    "granitemoe": ("bytes", DECODER | EXPERTS | GRANITE | {"tie_word_embeddings": True}),
    "qwen3_moe": ("bytes", DECODER | QWEN_EXPERTS | {"norm_topk_prob": True}),
    "gpt_oss": ("bytes", TWO | EXPERTS | WINDOWS | {"rope_parameters": YARN}),
    "qwen3_5_text": ("bytes", DELTA_NET),
    "qwen3_5_moe_text": ("bytes", DELTA_NET | QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}),
    "lfm2": ("bytes", TWO | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}),
    "gemma4_text": ("bare pieces", GEMMA4_LARGE),
}
EYES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 14}
QWEN_EYES = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
#: Decoders inside models that also see, each with the type of its language model and the settings of its tower.
WRAPPED = {
    "gemma3": ("pieces", DECODERS["gemma3_text"][1], "gemma3_text", EYES | {"image_size": 224}),
    "gemma4": ("bare pieces", GEMMA4_SMALL, "gemma4_text", EYES | {"num_key_value_heads": 2, "head_dim": 16}),
    "mistral3": ("bytes", DECODER | {"head_dim": 32}, "mistral", EYES | {"model_type": "pixtral"}),
    "qwen3_5": ("bytes", DELTA_NET, "qwen3_5_text", QWEN_EYES),
    "qwen3_5_moe": ("bytes", UNTRACED["qwen3_5_moe_text"][1], "qwen3_5_moe_text", QWEN_EYES),
}
#: Models of sentence-transformers, each with its type and how it pools.
EMBEDDERS = {
    "bert_embedding": ("words", DECODER, "bert", "mean_tokens"),
    "qwen2_embedding": ("bytes", DECODER, "qwen2", "lasttoken"),
    "qwen3_embedding": ("bytes", DECODER | {"head_dim": 32}, "qwen3", "lasttoken"),
}
TEXT_MODELS = DECODERS | UNTRACED | WRAPPED | EMBEDDERS


def sentences(count, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS.split(), k=chance.randint(4, 12))) for _ in range(count)]


@cache
def tokenizer_of(kind):
    """A byte-level BPE as GPT-2 has, a SentencePiece BPE as Llama 2 or, bare, as Gemma has, or BERT's WordPiece."""
    if kind == "words":
        letters = sorted(set(WORDS.lower().replace(" ", "") + "abcdefghijklmnopqrstuvwxyz:"))
        pieces = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
        pieces += ["the", "small", "model", "row", "hold", "cafe"]
        return transformers.BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)})
    specials = ["<unk>", "<s>", "</s>"]
    if kind == "bytes":
        core = tokenizers.Tokenizer(models.BPE())
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=370, special_tokens=specials, initial_alphabet=alphabet)
        core.train_from_iterator(sentences(200), trainer)
    else:
        trained = tokenizers.Tokenizer(models.BPE())
        trained.pre_tokenizer = pre_tokenizers.Metaspace()
        trained.train_from_iterator(sentences(200), trainers.BpeTrainer(vocab_size=110))
        pieces = sorted(trained.get_vocab(), key=trained.token_to_id)
        tokens = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
        merges = [(p[:cut], p[cut:]) for p in pieces for cut in range(len(p)) if {p[:cut], p[cut:]} <= set(pieces)]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        core = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
        start = [] if kind == "bare pieces" else [normalizers.Prepend("▁")]
        core.normalizer = normalizers.Sequence([*start, normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        core.decoder = decoders.Sequence(steps)
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **named)


class Zoo:
    """Tiny random models in folders. A capture takes seconds, so all processes of a test run share them in `store`."""

    def __init__(self, root, store):
        self.root, self._store, self._graphs = root, store, {}
        self.text = root / "text.txt"
        self.text.write_text("\n".join(sentences(64, seed=1)), encoding="utf-8")

    def save(self, name, auto, config, *companions):
        torch.manual_seed(0)
        model = auto.from_config(config)
        for parameter in model.parameters():  # or a norm's weight, or a bias, could be lost unnoticed
            if parameter.ndim == 1:
                parameter.data += torch.randn_like(parameter) * 0.2
        for part in (model.bfloat16() if name == "llama" else model, *companions):
            part.save_pretrained(self.root / name)

    def folder(self, name):
        if not (self._store / name).exists():
            self._build(name)
            with suppress(OSError):  # another process was faster
                (self.root / name).rename(self._store / name)
        return self._store / name

    def _build(self, name):
        tokens = {"vocab_size": 384, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
        if name in DECODERS or name in UNTRACED:
            kind, settings = TEXT_MODELS[name]
            config = transformers.AutoConfig.for_model(name, **copy.deepcopy(settings), **tokens)
            self.save(name, transformers.AutoModelForCausalLM, config, tokenizer_of(kind))
        elif name in WRAPPED:
            kind, settings, inner, eyes = WRAPPED[name]
            text = copy.deepcopy(settings) | tokens | {"model_type": inner}
            config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=dict(eyes))
            self.save(name, transformers.AutoModelForImageTextToText, config, tokenizer_of(kind))
        elif name in EMBEDDERS:
            kind, settings, inner, pooling = EMBEDDERS[name]
            config = transformers.AutoConfig.for_model(inner, **settings | tokens | {"num_key_value_heads": 4})
            self.save(name, transformers.AutoModel, config, tokenizer_of(kind))
            (folder := self.root / name / "1_Pooling").mkdir()
            (folder / "config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
            modules = [{"path": folder.name, "type": "sentence_transformers.models.Pooling"}]
            (folder.parent / "modules.json").write_text(json.dumps(modules))
        elif name == "bert":
            config = transformers.BertConfig(**SMALL, **tokens, max_position_embeddings=32, num_labels=3)
            self.save(name, transformers.AutoModelForSequenceClassification, config, tokenizer_of("bytes"))
        elif name == "t5":
            sizes = {"d_model": 64, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
            config = transformers.T5Config(**sizes, **tokens, decoder_start_token_id=0)
            self.save(name, transformers.AutoModelForSeq2SeqLM, config, tokenizer_of("bytes"))
        elif name == "whisper":
            sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
            sizes = {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()}
            sizes |= {"d_model": 32, "max_source_positions": 50, "max_target_positions": 16}
            config = transformers.WhisperConfig(**sizes, **tokens, decoder_start_token_id=1, begin_suppress_tokens=None)
            processor = transformers.WhisperFeatureExtractor(chunk_length=1)
            self.save(name, transformers.AutoModelForSpeechSeq2Seq, config, processor)
        elif name in ("clip", "siglip"):
            text, eyes = SMALL | tokens | {"max_position_embeddings": 32}, SMALL | {"image_size": 32, "patch_size": 16}
            config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=eyes)
            processor = transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32})
            tokenizer = copy.deepcopy(tokenizer_of("words"))  # it ends each text with the token 2
            if name == "siglip":
                tokenizer.init_kwargs["model_input_names"] = ["input_ids"]
                tokenizer.model_input_names = ["input_ids"]
            self.save(name, transformers.AutoModel, config, processor, tokenizer)
        else:
            config = transformers.ViTConfig(**SMALL, image_size=32, patch_size=16, num_labels=5)
            processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
            self.save(name, transformers.AutoModelForImageClassification, config, processor)

    def data(self, name):
        """What a user would have: text, a recording or a folder of pictures."""
        noise = np.random.default_rng(0)
        if name == "whisper":
            soundfile.write(path := self.root / "speech.flac", noise.normal(0, 0.1, (4 * 8000, 2)), 8000)
            return path
        if name in ("vit", "clip", "siglip"):
            (path := self.root / f"{name} pictures").mkdir(exist_ok=True)
            if name != "vit":
                shutil.copy(self.text, path)
            for index in range(8):
                Image.fromarray(noise.integers(0, 255, (40 + index, 50, 3), np.uint8)).save(path / f"{index}.png")
            return path
        return self.text

    def samples(self, name, count=4):
        return qcore.read_samples(self.data(name), self.graph(name), limit=count, reader="processor")

    def feed(self, name, tokens):
        return feed_for(self.graph(name), {"input_ids": torch.tensor([tokens])})

    def tokenizer(self, name):
        return tokenizer_of(TEXT_MODELS[name][0] if name in TEXT_MODELS else "bytes")

    def graph(self, name):
        if name not in self._graphs:
            if not (run := self._store / f"{name}.qcore").exists():
                qcore.Result(qcore.load(self.folder(name)), qcore.QuantConfig()).save(self.root / run.name)
                (self.root / run.name).replace(run)
            self._graphs[name] = qcore.load(run)
        return self._graphs[name].copy()

    def module(self, name, folder=None):
        """As transformers itself loads it."""
        config = transformers.AutoConfig.from_pretrained(folder := folder or self.folder(name))
        architecture = getattr(transformers, config.architectures[0])
        return architecture.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").requires_grad_(
            False
        )


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    transformers.logging.disable_progress_bar()
    base = tmp_path_factory.getbasetemp()
    store = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "models"
    store.mkdir(exist_ok=True)
    return Zoo(tmp_path_factory.mktemp("zoo"), store)


@pytest.fixture
def llama_cpp():
    if not shutil.which("llama-results"):
        pytest.skip("llama.cpp's programs are not on PATH")
