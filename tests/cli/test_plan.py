"""`shoal plan`: sizes and layouts from a config alone."""

import json
import shlex
import subprocess

import pytest

GIB = 1 << 30
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}


def run(shoal, *args):
    return subprocess.run([shoal, "plan", *map(str, args)], capture_output=True, text=True)


def plan(shoal, *args):
    result = run(shoal, *args, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def folder_of(tmp_path):
    def write(config, name="model"):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        return tmp_path / name

    return write


def test_llama_3_8b_keeps_only_its_kv_heads(shoal, folder_of):
    result = plan(shoal, folder_of(LLAMA_8B), "--context", 8192)
    assert (result["kv_bytes"], result["kv_bytes_per_token"]) == (GIB, 128 << 10)
    assert (result["weight_type"], result["memory_bytes"]) == ("bf16", None)
    assert result["recommended"]["reason"].startswith("with no limit on memory")
    assert "KV:      1.0 GiB in f16" in run(shoal, folder_of(LLAMA_8B)).stdout
    assert (
        plan(shoal, folder_of(LLAMA_8B), "--batch", 3, "--context", 4065)["kv_bytes"] == 1.5 * GIB
    )
    assert plan(shoal, folder_of(LLAMA_8B | {"num_key_value_heads": 32}))["kv_bytes"] == 4 * GIB


@pytest.mark.parametrize(("name", "bits"), [("bf16", 16), ("q8_0", 8.5), ("q4_0", 4.5)])
def test_the_kv_type_sets_the_size_and_is_in_the_command(shoal, folder_of, name, bits):
    flags = [folder_of(LLAMA_8B), "--context", 8192, "--kv-type", name.upper()]
    result = plan(shoal, *flags)
    assert (result["kv_type"], result["kv_bytes"]) == (name, GIB * bits / 16)
    text = run(shoal, *flags).stdout
    assert f" in {name} for 1 request" in text and f" --kv-type {name} " in text


def test_a_config_that_names_no_type_is_said_to_be_taken_for_f32(shoal, folder_of):
    folder = folder_of(LLAMA_8B | {"torch_dtype": None})
    assert "29.9 GiB in f32, since the config names no" in run(shoal, folder).stdout
    assert "15.0 GiB in f16\n" in run(shoal, folder, "--quant", "f16").stdout


def test_llama_3_70b_on_16_gpus(shoal, folder_of):
    folder = folder_of(LLAMA_70B)
    arguments = [folder, "--workers", 16, "--memory", "80G", "--gpu", "--batch", 32]
    result = plan(shoal, *arguments)
    best = result["recommended"]
    assert (best["tp"], best["pp"], best["replicas"], best["kv_bytes"]) == (4, 1, 4, 20 * GIB)
    assert best["command"] == f"shoal model add {folder} --tp 4 --max-context 8192"
    assert result["layouts"][0].items() <= best.items()
    assert [rank["kv_heads"]["begin"] for rank in best["ranks"]] == [0, 2, 4, 6]
    for layout in result["layouts"]:
        assert layout["fits"] == (layout["weight_bytes"] + layout["kv_bytes"] <= 80 * GIB)
        assert layout["fits"] == (layout["tp"] * layout["pp"] >= 3)
        assert layout["crosses_hosts"] == (layout["tp"] > 8)
    text = run(shoal, *arguments).stdout
    assert "Recommended: 4 replicas of tp 4 x pp 1" in text
    assert " 4 1 4 32.9 GiB 20.0 GiB 49.2 MiB fits " in " ".join(text.split())


def test_it_finds_the_fewest_workers_and_quotes_its_command(shoal, folder_of):
    folder = folder_of(LLAMA_70B, "it's big")
    best = plan(shoal, folder, "--memory", "24G", "--quant", "q4_0")["recommended"]
    flags = "--workers 2 --tp 2 --quant q4_0 --max-context 8192"
    assert shlex.split(best["command"]) == ["shoal", "serve", str(folder), *flags.split()]


def test_it_shows_the_layout_that_is_asked_for(shoal, folder_of):
    result = plan(shoal, folder_of(LLAMA_8B) / "config.json", "--tp", 3, "--pp", 2)
    assert (result["workers"], len(result["layouts"])) == (6, 1)
    ranks = result["recommended"]["ranks"]
    assert [rank["stage"] for rank in ranks] == [1, 1, 1, 0, 0, 0]
    assert sum(rank["kv_bytes"] for rank in ranks) == GIB
    assert plan(shoal, folder_of(LLAMA_8B), "--pp", 2, "--workers", 4)["recommended"]["tp"] == 1


def test_when_nothing_fits_it_shows_the_nearest_and_fails(shoal, folder_of):
    arguments = [folder_of(LLAMA_70B), "--workers", 4, "--memory", "24G"]
    result = run(shoal, *arguments)
    assert result.returncode == 1
    assert "no layout fits 131.4 GiB of weights" in result.stderr
    assert "does not fit" in result.stdout and "Recommended" not in result.stdout
    reply = json.loads(run(shoal, *arguments, "--json").stdout)
    assert (reply["recommended"], reply["layouts"][0]["tp"]) == (None, 4)


@pytest.mark.parametrize(
    ("config", "flags", "status", "message"),
    [
        (LLAMA_8B, ["--context", 8193], 2, "the model's context is 8192 tokens"),
        (LLAMA_8B, ["--tp", 4, "--workers", 3], 2, "need 4 workers, not 3"),
        (LLAMA_8B, ["--tp", 2, "--replicas", 4096], 2, "a cluster has at most 4096"),
        (LLAMA_8B, ["--tp", "many"], 2, "--tp must be auto or an integer from 1 to 64"),
        (LLAMA_8B, ["--tp", 16, "--pp", 5], 2, "a replica has at most 64"),
        (LLAMA_8B, ["--pp", 33], 1, "needs a layer for each stage, and the model has 32"),
        (LLAMA_8B | {"model_type": "mamba"}, [], 1, '"mamba" is not supported'),
        (LLAMA_8B | {"num_key_value_heads": 5}, [], 1, "must divide"),
        ([], [], 1, "config.json"),
    ],
)
def test_mistakes_are_explained(shoal, folder_of, config, flags, status, message):
    result = run(shoal, folder_of(config), *flags)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr


def test_a_missing_file_is_not_taken_for_a_hub_id(shoal):
    assert "there is no file configs/llama.json" in run(shoal, "configs/llama.json").stderr


def test_published_configs_are_sized_or_refused_by_name(shoal, shared_data):
    configs = shared_data / "configs"
    assert plan(shoal, configs / "llama-3-8b.neuron.json")["kv_bytes"] == GIB
    for path in configs.glob("*.json"):
        kind = json.loads(path.read_text())["model_type"]
        result = run(shoal, path, "--workers", 16, "--memory", "80G")
        assert result.returncode == 0 or f'"{kind}" is not supported' in result.stderr
