"""A file of `shoal quantize` is the model that it was made from, as --quant would round it."""

import resource

import pytest

from tests.cli.quantize.tools import FAMILIES, MODELS, TEXT, replace_bytes
from tests.cluster.harness import Server


def in_full_run(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def assert_same_logits(tools, model, *options, context=200):
    figures = tools.score(model, "--base", tools.out, *options, context=context)
    assert figures["kl_divergence_max"] == 0
    assert figures["perplexity"] == figures["base_perplexity"]


@pytest.mark.parametrize("name", FAMILIES)
def test_f32_gives_the_logits_of_the_folder(tools, name):
    assert tools.quantize(MODELS / name, "f32")["relative_error"] == 0
    assert_same_logits(tools, MODELS / name, "--quant", "f32")


# GGUF has no keys for the first's attention scales, and our reader none for the second's amplitude.
@pytest.mark.parametrize("name", sorted(set(FAMILIES) - {"gpt2-bare", "deepseek-v3"}))
def test_the_standard_keys_describe_the_model_too(tools, name):
    tools.quantize(MODELS / name, "f32")
    replace_bytes(tools.out, b"shoal.config", b"other.config")
    assert tools.score(tools.out, "--base", MODELS / name)["kl_divergence"] < 1e-6


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        *(("llama", recipe) for recipe in ("f16", "q8_0", "q2_k")),
        *(
            in_full_run("llama", recipe)
            for recipe in ("q6_k", "q5_k_m", "q4_k_m", "q4_0", "q3_k_m")
        ),
        ("gpt2", "q4_k_m"),
        in_full_run("gpt2", "q8_0"),
        ("granite-moe", "q3_k_m"),
        ("deepseek-v3", "q5_k_m"),
        in_full_run("deepseek-v3", "bf16"),
    ],
)
def test_a_recipe_gives_the_logits_of_quant(tools, name, recipe):
    folder = tools.wide(name)
    report = tools.quantize(folder, recipe)
    assert report["file_bytes"] == tools.out.stat().st_size
    assert report["relative_error"] > 0
    assert_same_logits(tools, folder, "--quant", recipe, context=24)


def test_serving_the_file_keeps_the_digest_and_the_sampling_defaults(shoal, tools):
    tools.quantize(MODELS / "llama3", "q4_0")
    answers = []
    for arguments in ([MODELS / "llama3", "--quant", "q4_0"], [tools.out]):
        with Server(shoal, *arguments) as server:
            answer = server.generate_json("the end", "--seed", "5", "--max-tokens", "40")
            answers.append((answer["token_ids"], answer["text"], answer["logits_digest"]))
    assert answers[0] == answers[1]


def test_threads_change_no_byte_and_no_figure(tools):
    folder = tools.wide("deepseek-v3")
    results = []
    for threads in ("1", "3"):
        report = tools.quantize(folder, "q4_k_m", "--threads", threads)
        results.append((tools.out.read_bytes(), report | {"log": ""}))
    assert results[0] == results[1]


@pytest.mark.full
def test_a_gguf_file_is_as_good_a_source_as_its_folder(tools):
    floats = tools.folder / "floats.gguf"
    folder = tools.wide("granite-moe")
    tools.quantize(folder, "f32", out=floats)
    tools.quantize(floats, "q4_k_m")
    assert_same_logits(tools, folder, "--quant", "q4_k_m", context=24)


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("llama", "deepseek-kv-b", "mistral-split") else in_full_run(name)
        for name in sorted(path.name for path in (MODELS / "gguf").iterdir())
    ],
)
def test_files_of_llama_cpp_keep_their_logits(tools, name):
    source = MODELS / "gguf" / name
    tools.quantize(source, "f32")
    assert_same_logits(tools, source, "--quant", "f32", context=24)


@pytest.mark.parametrize("name", ["gptq-act-order", "awq-deepseek", "bnb-nf4-nested"])
def test_a_quantised_checkpoint_is_a_source_too(tools, name):
    source = MODELS / "quantised" / name
    assert "a second time" in tools.quantize(source, "q4_0")["log"]
    tools.quantize(source, "f32")
    assert_same_logits(tools, source, "--quant", "f32", context=24)


def test_overrides_count_in_order_and_show_in_the_report(tools):
    folder = tools.wide("llama")
    options = ["--override", "Attention=F16", "--override", "blk.1.attn_v=q6_k"]
    report = tools.quantize(folder, "q4_0", *options)
    roles = report["roles"]
    assert roles["attn_q"]["tensors"] == {"f16": 2}
    assert roles["attn_v"]["tensors"] == {"f16": 1, "q6_k": 1}
    assert (roles["ffn_up"]["bits_per_weight"], roles["ffn_up"]["weights"]) == (4.5, 2 * 256 * 288)
    assert sum(role["tensor_bytes"] for role in roles.values()) == report["tensor_bytes"]
    # Half precision has 11 bits, and 16 levels cover a block's range of about 4.5 deviations.
    assert 1e-4 < roles["attn_q"]["relative_error"] < 3e-4
    assert 0.07 < roles["ffn_up"]["relative_error"] < 0.1

    table = tools.run(folder, "q4_0", "--force", *options).stdout
    total = next(line for line in table.splitlines() if line.startswith("total")).split()
    assert f"{report['bits_per_weight']:.2f}" in total
    assert f"{report['relative_error']:.2%}" in total


def test_rows_that_are_not_whole_blocks_become_f16(tools):
    assert set(tools.quantize(MODELS / "llama", "q4_0")["tensors"]) == {"f16", "f32"}
    assert_same_logits(tools, MODELS / "llama", "--quant", "f16")


def test_calibration_lowers_the_divergence_on_any_number_of_threads(tools):
    folder = tools.wide("llama")
    tools.quantize(folder, "q3_k_m")
    plain = tools.score(tools.out, "--base", folder)["kl_divergence"]
    options = ["--calibration", TEXT, "--calibration-tokens", "600"]
    assert tools.quantize(folder, "q3_k_m", *options)["calibration_tokens"] == 600
    assert tools.score(tools.out, "--base", folder)["kl_divergence"] < plain
    first = tools.out.read_bytes()
    tools.quantize(folder, "q3_k_m", *options, "--threads", "2")
    assert tools.out.read_bytes() == first


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("mistral", "other results beyond 45 tokens"),
        ("llama-yarn", "ignores YaRN's beta_fast"),
        ("gpt2-bare", "ignores scale_attn_weights"),
        ("qwen3-moe", "cannot load a model with mlp_only_layers"),
        ("deepseek-v3", "rms_norm_eps"),
        ("granite-moe", None),
    ],
)
def test_what_llama_cpp_will_miss_is_named(tools, name, warning):
    log = tools.quantize(MODELS / name, "f16")["log"]
    assert warning in log if warning else "llama.cpp" not in log


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"format_version\4\0\0\0\1", b"format_version\4\0\0\0\2", "written by a newer shoal"),
        (b'"hidden_size":48', b'"hidden_size":[8', "shoal.config: "),
        (b'"model_type":"llama"', b'"model_type":"qwen2"', "shoal.config: "),
    ],
)
def test_our_own_keys_are_checked_when_read(tools, old, new, cause):
    source = tools.folder / "source.gguf"
    tools.quantize(MODELS / "llama", "f16", out=source)
    replace_bytes(source, old, new)
    tools.assert_refused(tools.run(source, "f32"), cause)


@pytest.mark.full
def test_a_model_is_quantised_in_less_memory_than_its_file_takes(tools, hub_model):
    limit_bytes = 80 << 20

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, limit_bytes))

    model = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    result = tools.run(model, "q4_k_m", preexec_fn=limit)
    assert result.returncode == 0, result.stderr
    assert tools.out.stat().st_size > limit_bytes
