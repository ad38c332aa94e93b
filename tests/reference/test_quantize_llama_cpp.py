"""llama.cpp loads the files of `shoal quantize`, tokenizes alike, and gives our perplexity."""

import json

import numpy as np
import pytest
from test_tokenizer_real import from_gguf, from_llama3, from_tiktoken, published_cases
from tokenizer_cases import write_json
from tokenizer_styles import STYLES

from tests.cli.quantize.tools import DATA_DIR, MODELS, TEXT, Tools
from tests.reference.llama_cpp import PeerPredictions, run_peer

pytestmark = pytest.mark.full

AWKWARD = "  It's 1234567, café\t中文 🐟\n\n    indented"
YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 128}
# Tiny models without what llama.cpp lacks, as the warnings of `shoal quantize` name it.
CHANGES = {
    "deepseek-v3": {"config": {"rms_norm_eps": 1e-6}},
    "llama-yarn": {"config": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.6}}},
    "mistral": {"config": {"sliding_window": None}},
    "mixtral": {"config": {"sliding_window": None}},
    "qwen2": {"config": {"use_sliding_window": False}},
    "qwen3": {"config": {"use_sliding_window": False, "layer_types": None}},
    "qwen3-moe": {
        "config": {"use_sliding_window": False, "num_hidden_layers": 1, "norm_topk_prob": True},
        "without": ["layers.1.", "layers.2."],
    },
}
AS_THEY_ARE = ["llama", "llama3", "llama-linear", "gpt2", "granite-moe", "deepseek-v3-fp8"]


@pytest.fixture
def tools(shoal, tmp_path):
    return Tools(shoal, tmp_path)


def peer_ids(model, text):
    options = ["-m", model, "--no-escape", "--stdin", "--ids"]
    result = run_peer("llama-tokenize", *options, text=text.encode())
    return json.loads(result.stdout.splitlines()[-1])


def assert_same_perplexity(tools, tolerance, context=256, windows=2):
    theirs = PeerPredictions(tools.out, TEXT, context, windows).perplexity()
    ours = tools.score(tools.out, "--scoring", "llama.cpp", context=context, windows=windows)
    print(f"perplexity: llama.cpp {theirs}, shoal {ours['perplexity']}")
    assert ours["perplexity"] == pytest.approx(theirs, rel=tolerance)


@pytest.mark.parametrize("name", [*AS_THEY_ARE, *CHANGES])
def test_tiny_model_of_each_family(tools, name):
    folder = tools.variant(name, **CHANGES[name]) if name in CHANGES else MODELS / name
    assert "llama.cpp" not in tools.quantize(folder, "f32")["log"]
    assert_same_perplexity(tools, 0.001)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        *(("llama", recipe) for recipe in ("q8_0", "q6_k", "q5_k_m", "q4_0", "q2_k")),
        ("gpt2", "q4_k_m"),
        ("granite-moe", "q3_k_m"),
        ("deepseek-v3", "q4_k_m"),
    ],
)
def test_each_recipe_diverges_as_much_there_as_here(tools, name, recipe):
    folder = tools.wide(name)
    tools.quantize(folder, "f32")
    base = PeerPredictions(tools.out, TEXT).logs()
    tools.quantize(folder, recipe)
    theirs = (np.exp(base) * (base - PeerPredictions(tools.out, TEXT).logs())).sum(axis=1).mean()
    options = ["--scoring", "llama.cpp", "--base", folder]
    ours = tools.score(tools.out, *options, context=256, windows=2)["kl_divergence"]
    print(f"divergence: llama.cpp {theirs}, shoal {ours}")
    # The two round activations to 8 bits in different ways, which adds a divergence of its own.
    assert ours == pytest.approx(theirs, rel=0.15, abs=0.001)


@pytest.mark.parametrize("style", sorted(path.name for path in (DATA_DIR / "tokenizers").iterdir()))
def test_each_style_of_tokenizer(tools, style):
    folder = tools.with_tokenizer(style)
    tools.quantize(folder, "f16")
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    text = TEXT.read_text() + AWKWARD + "".join(token["content"] for token in added)
    assert peer_ids(tools.out, text) == tools.tokenize(folder, text)


@pytest.mark.parametrize(
    ("name", "style", "convert", "size"),
    [
        ("llama-spm", "llama2", from_gguf, 32000),
        ("llama-bpe", "llama3", from_llama3, 128256),
        ("qwen2", "qwen", from_tiktoken, 151936),
    ],
)
def test_real_vocabulary_fits_the_standard_keys(tools, shared_data, name, style, convert, size):
    vocabularies = shared_data / "vocab"
    folder = tools.variant("llama", {265: size}, {"vocab_size": size, "eos_token_id": 2})
    write_json(folder / "tokenizer.json", convert(vocabularies, name, STYLES[style]))
    if style == "llama2":
        roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
        write_json(folder / "tokenizer_config.json", roles)
    assert "warn" not in tools.quantize(folder, "f16")["log"]
    text = " ".join(case["text"] for case in published_cases(vocabularies, name))
    assert peer_ids(tools.out, text) == tools.tokenize(folder, text)


@pytest.mark.parametrize(
    ("model_id", "recipe"),
    [("openai-community/gpt2", "q4_0"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "q4_k_m")],
)
def test_real_model(tools, hub_model, model_id, recipe):
    folder = hub_model(model_id)
    assert "warn" not in tools.quantize(folder, recipe)["log"]
    text = TEXT.read_text() + AWKWARD + "<|endoftext|>"
    assert peer_ids(tools.out, text) == tools.tokenize(folder, text)
    # Over so few tokens, two builds of llama.cpp differ from each other by 0.4%.
    assert_same_perplexity(tools, 0.01, context=512, windows=3)
