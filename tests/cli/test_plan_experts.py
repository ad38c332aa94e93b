"""`shoal plan` for mixtures of experts."""

import json
import math
from pathlib import Path

import pytest

from tests.cli.test_plan import GIB, LLAMA_8B, plan, run

MODELS = Path(__file__).resolve().parents[1] / "data" / "models"
MIXTRAL = {
    "model_type": "mixtral",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 32000,
    "torch_dtype": "bfloat16",
}
# The family's defaults are the sizes of the published model.
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "max_position_embeddings": 163840,
    "torch_dtype": "bfloat16",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
H100S = ["--gpu", "--memory", "72G"]


@pytest.fixture
def file_of(tmp_path):
    def write(config):
        path = tmp_path / f"{config['model_type']}.json"
        path.write_text(json.dumps(config))
        return path

    return write


def test_the_published_sizes(shoal, file_of):
    assert "46.7B parameters, of which 12.9B are active" in run(shoal, file_of(MIXTRAL)).stdout
    assert "671B parameters, of which 37.6B are active" in run(shoal, file_of(DEEPSEEK)).stdout
    result = plan(shoal, file_of(DEEPSEEK))
    assert (result["weight_type"], result["latent_size"]) == ("fp8", 576)
    assert result["kv_bytes_per_token"] == 61 * 576 * 2
    each = 3 * 7168 * 2048 * 132 // 128
    assert result["experts"] == {"layers": 58, "per_layer": 256, "per_token": 8, "bytes_each": each}


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "granite-moe", "deepseek-v3", "qwen2"])
def test_parameters_are_those_of_the_checkpoint(shoal, name):
    header = {}
    for path in (MODELS / name).glob("*.safetensors"):
        content = path.read_bytes()
        header |= json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    header.pop("__metadata__", None)
    result = plan(shoal, MODELS / name)
    predictor = f"model.layers.{result['layers']}."
    sizes = [math.prod(each["shape"]) for key, each in header.items() if predictor not in key]
    assert result["parameters"] == sum(sizes)


def test_a_mixture_gets_a_pool_only_where_a_replica_would_span_hosts(shoal, file_of):
    assert plan(shoal, file_of(MIXTRAL), *H100S, "--workers", 16)["pool"] is None
    result = plan(shoal, file_of(DEEPSEEK), *H100S, "--workers", 16)
    pool, best = result["pool"], result["recommended"]
    assert (pool["ep"], pool["expert_replicas"], pool["experts_only"]) == (16, 1, False)
    assert pool["slots"] == math.ceil(58 * 256 / 16 * 1.12)
    assert pool["host_bytes"] == pool["slots"] * result["experts"]["bytes_each"]
    assert pool["wire_bytes_per_token"] == 58 * (8 + 8) * 7168 * 4
    assert pool["host_bytes"] + best["weight_bytes"] + best["kv_bytes"] <= 72 * GIB
    assert " --ep 16" in best["command"] and not best["crosses_hosts"]
    own = plan(shoal, file_of(DEEPSEEK), *H100S, "--workers", 16, "--ep", 1)
    assert own["pool"] is None and own["recommended"]["pp"] > 1


def test_hosts_that_are_full_leave_the_replicas_to_other_workers(shoal, file_of):
    flags = [file_of(MIXTRAL), "--memory", "48G", "--ep", 4, "--expert-replicas", 2, "--tp", 1]
    result = plan(shoal, *flags)
    assert (result["workers"], result["pool"]["experts_only"]) == (5, True)
    assert "--ep 4 --expert-replicas 2" in result["recommended"]["command"]
    assert "give the hosts --experts-only" in run(shoal, *flags).stdout


def test_a_pool_may_need_more_workers_than_a_replica_can_have(shoal, file_of):
    result = plan(shoal, file_of(DEEPSEEK), "--memory", "8G")
    assert result["workers"] > result["pool"]["ep"] > 64 and result["pool"]["experts_only"]
    fewer = run(shoal, file_of(DEEPSEEK), "--memory", "8G", "--workers", result["workers"] - 1)
    assert fewer.returncode == 1 and "of experts" in fewer.stderr, fewer.stderr


def test_spare_slots_give_way_to_memory_and_never_exceed_the_experts(shoal, file_of):
    doubled = plan(shoal, file_of(MIXTRAL), "--ep", 2, "--expert-replicas", 2, "--memory", "200G")
    assert doubled["pool"]["slots"] == 32 * 8
    tight = plan(shoal, file_of(DEEPSEEK), "--workers", 18, "--ep", 16, "--memory", "42G")
    assert tight["pool"]["slots"] == 42 * GIB // tight["experts"]["bytes_each"]


@pytest.mark.parametrize(("workers", "warned"), [(8, True), (9, True), (16, False)])
def test_copies_that_would_share_a_machine_are_pointed_out(shoal, file_of, workers, warned):
    flags = [file_of(MIXTRAL), "--expert-replicas", 2, "--workers", workers]
    assert plan(shoal, *flags)["pool"]["copies_share_a_machine"] == warned
    assert ("Warning: with these slots" in run(shoal, *flags).stdout) == warned


def test_no_workers_are_added_for_hosts_that_lack_memory(shoal, file_of):
    result = run(shoal, file_of(MIXTRAL), "--ep", 2, "--memory", "8G", "--json")
    assert (result.returncode, json.loads(result.stdout)["workers"]) == (1, 2)


@pytest.mark.parametrize(
    ("config", "flags", "status", "cause"),
    [
        (LLAMA_8B, ["--ep", 2], 2, "is a dense model"),
        (MIXTRAL, ["--ep", 4, "--workers", 2], 2, "need 4 workers, not 2"),
        (MIXTRAL, ["--ep", 2, "--expert-replicas", 3], 2, "raise --ep to at least 3"),
        (MIXTRAL, ["--ep", 2, "--memory", "8G"], 1, "each of 2 expert hosts needs 47.2 GiB"),
    ],
)
def test_what_cannot_be_is_explained(shoal, file_of, config, flags, status, cause):
    result = run(shoal, file_of(config), *flags)
    assert result.returncode == status and cause in result.stderr, result.stderr
