"""`shoal perplexity`: its input, output and refusals."""

import json
import shutil
import subprocess

import pytest

TEXT = "One line of café text.\nAnd then another, to score.\n"


@pytest.fixture
def model(source_dir):
    return source_dir / "tests" / "data" / "models" / "llama"


@pytest.fixture
def perplexity(shoal, model, tmp_path):
    def run(content, *options, folder=model):
        (tmp_path / "text.txt").write_bytes(content)
        command = [shoal, "perplexity", folder, tmp_path / "text.txt", "--threads", "1", *options]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    return run


def test_plain_output_agrees_with_json(perplexity):
    figures = json.loads(perplexity(TEXT.encode(), "--json", "--context", "16").stdout)
    assert figures["windows"] == -(-figures["tokens"] // 16)
    assert figures["scored_tokens"] == figures["tokens"] - figures["windows"]
    assert perplexity(TEXT.encode(), "--context", "16").stdout == (
        f"perplexity {figures['perplexity']:.4f} over {figures['scored_tokens']} tokens, "
        "with a context of 16\n"
    )


@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r")]
)
def test_text_saved_another_way_scores_the_same(perplexity, encoding, line_end):
    saved = perplexity(TEXT.replace("\n", line_end).encode(encoding), "--json")
    assert json.loads(saved.stdout) == json.loads(perplexity(TEXT.encode(), "--json").stdout)


def test_standard_input_threads_and_isa_change_no_bit(shoal, model, perplexity):
    command = [shoal, "perplexity", model, "-", "--json", "--threads", "2", "--isa", "scalar"]
    piped = subprocess.run(command, input=TEXT.encode(), capture_output=True, timeout=120)
    assert json.loads(piped.stdout) == json.loads(perplexity(TEXT.encode(), "--json").stdout)


@pytest.mark.parametrize(
    ("content", "options", "exit_status", "cause"),
    [
        (b"", [], 1, "too short"),
        (b"a", [], 1, "too short"),
        (b"caf\xe9 au lait", [], 1, "UTF-8"),
        ("plain words".encode("utf-16-le"), [], 1, "NUL byte at offset 1"),
        (b"text", ["--context", "4097"], 1, "limit is 4096"),
        (b"text", ["--context", "1"], 2, "--context"),
        (b"text", ["--scoring", "llama.cpp"], 1, "do not fill a window"),
        (b"text", ["--scoring", "llama.cpp", "--context", "2"], 1, "no token to predict"),
        (b"text", ["--base", "./absent"], 1, "--base: "),
        (b"text", ["--quant", "q3"], 2, "q4_0"),
    ],
)
def test_bad_input_is_named(perplexity, content, options, exit_status, cause):
    result = perplexity(content, *options)
    assert (result.returncode, result.stdout) == (exit_status, "")
    assert cause in result.stderr


def test_token_beyond_the_vocabulary_is_refused(perplexity, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 10}))
    result = perplexity(TEXT.encode(), folder=folder)
    assert result.returncode == 1
    assert "the model has only 10 tokens" in result.stderr


def test_llama_cpp_scoring_takes_the_second_half_of_whole_windows(perplexity):
    options = ["--json", "--context", "16", "--scoring", "LLAMA.CPP"]
    figures = json.loads(perplexity(TEXT.encode(), *options).stdout)
    assert figures["windows"] == figures["tokens"] // 16 > 1
    assert figures["scored_tokens"] == figures["windows"] * 7
    first = json.loads(perplexity(TEXT.encode(), *options, "--windows", "1").stdout)
    assert (first["windows"], first["scored_tokens"]) == (1, 7)


def test_each_kv_type_strays_further_from_the_base(perplexity, model):
    def divergence(name):
        result = perplexity(TEXT.encode(), "--json", "--base", model, "--kv-type", name)
        return json.loads(result.stdout)["kl_divergence"]

    assert 0 == divergence("f16") < divergence("bf16") < divergence("q8_0") < divergence("q4_0")


def test_the_base_is_never_quantised(perplexity, model):
    def against_base(*options):
        return json.loads(perplexity(TEXT.encode(), "--json", "--base", model, *options).stdout)

    same = against_base()
    fine, coarse = (against_base("--quant", name) for name in ("q8_0", "q4_0"))
    assert same["kl_divergence_max"] == 0
    assert same["top_token_agreement"] == 1 > coarse["top_token_agreement"]
    assert same["perplexity"] == fine["base_perplexity"] == coarse["base_perplexity"]
    assert 0 < fine["kl_divergence"] < coarse["kl_divergence"] < coarse["kl_divergence_p99"]
    text = perplexity(TEXT.encode(), "--base", model, "--quant", "q4_0").stdout
    assert f"KL divergence {coarse['kl_divergence']:.6f} +/- " in text


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("config.json", '"vocab_size": 265', '"vocab_size": 300', "has 300 tokens"),
        ("tokenizer.json", '"a":64,"b":65', '"a":65,"b":64', "at token 64"),
    ],
)
def test_a_base_with_another_vocabulary_is_refused(
    perplexity, model, tmp_path, file, old, new, cause
):
    base = shutil.copytree(model, tmp_path / "base")
    (base / file).write_text((base / file).read_text().replace(old, new))
    result = perplexity(TEXT.encode(), "--base", base)
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr
