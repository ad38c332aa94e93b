"""llama.cpp loads the files of `shoal quantize`, tokenizes alike, and gives our perplexity."""

import json
import re
import shutil
import subprocess

import pytest

from tests.cli.quantize.tools import DATA_DIR, MODELS, TEXT, Tools, tokenizer_cases

pytestmark = pytest.mark.full

YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 128}
# Tiny models without what llama.cpp lacks, as the warnings of `shoal quantize` name it.
CHANGES = {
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
AS_THEY_ARE = ["llama", "llama3", "llama-linear", "gpt2", "granite-moe"]


@pytest.fixture
def tools(shoal, tmp_path):
    return Tools(shoal, tmp_path)


def run_peer(name, model, *options, text=None):
    if not shutil.which(name):
        pytest.skip(f"{name} is not on the PATH")
    command = [name, "-m", model, "--no-escape", *options]
    result = subprocess.run(command, input=text, capture_output=True, timeout=600)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return result


def peer_ids(model, text):
    result = run_peer("llama-tokenize", model, "--stdin", "--ids", text=text.encode())
    return json.loads(result.stdout.splitlines()[-1])


def assert_same_perplexity(tools, tolerance, context=256, windows=2):
    options = ["-f", TEXT, "-t", "1", "--no-warmup", "--chunks", str(windows)]
    result = run_peer(
        "llama-perplexity", tools.out, *options, "-c", str(context), "-b", str(context)
    )
    theirs = float(re.search(rb"PPL = ([\d.]+)", result.stdout + result.stderr)[1])
    ours = tools.score(tools.out, "--scoring", "llama.cpp", context=context, windows=windows)
    print(f"llama.cpp {theirs}, shoal {ours['perplexity']}")
    assert ours["perplexity"] == pytest.approx(theirs, rel=tolerance)


@pytest.mark.parametrize("name", [*AS_THEY_ARE, "deepseek-v3", "deepseek-v3-fp8", *CHANGES])
def test_tiny_model_of_each_family(tools, name):
    folder = tools.variant(name, **CHANGES[name]) if name in CHANGES else MODELS / name
    assert "llama.cpp" not in tools.quantize(folder, "f32")["log"]
    assert_same_perplexity(tools, 0.002)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        *(("llama", recipe) for recipe in ("bf16", "q8_0", "q6_k", "q5_k_m", "q4_0", "q2_k")),
        ("gpt2", "q4_k_m"),
        ("granite-moe", "q3_k_m"),
        ("deepseek-v3", "q4_k_m"),
    ],
)
def test_each_recipe(tools, name, recipe):
    tools.quantize(tools.wide(name), recipe)
    assert_same_perplexity(tools, 0.01)


@pytest.mark.parametrize("style", sorted(path.name for path in (DATA_DIR / "tokenizers").iterdir()))
def test_each_style_of_tokenizer(tools, style):
    folder = tools.with_tokenizer(style)
    tools.quantize(folder, "f16")
    text = "".join(case["text"] for case in tokenizer_cases(style) if case.get("plain") is None)
    assert peer_ids(tools.out, text) == tools.tokenize(folder, text)


@pytest.mark.parametrize(
    ("model_id", "recipe"),
    [("openai-community/gpt2", "q4_0"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "q4_k_m")],
)
def test_real_model(tools, hub_model, model_id, recipe):
    folder = hub_model(model_id)
    assert "warn" not in tools.quantize(folder, recipe)["log"]
    text = TEXT.read_text() + "<|endoftext|>"
    assert peer_ids(tools.out, text) == tools.tokenize(folder, text)
    assert_same_perplexity(tools, 0.005, windows=4)
