"""Damaged, lying and unusual checkpoints, and the pack cache between processes."""

import fcntl
import json
import os
import random
import shutil
import struct
import subprocess

import pytest

from tests.cli.model_copy import Model

NORM = "model.norm.weight"
UP = "model.layers.1.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"
FP8 = "deepseek-v3-fp8"
FP8_UP = "model.layers.1.mlp.experts.5.up_proj.weight"
INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture
def copy_model(shoal, tmp_path):
    return lambda name: Model(shoal, name, tmp_path)


@pytest.fixture
def llama(copy_model):
    return copy_model("llama")


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ],
)
def test_link_that_leads_nowhere_is_not_taken_for_an_absent_file(llama, name):
    (llama.folder / name).unlink(missing_ok=True)
    (llama.folder / name).symlink_to("../../blobs/0123")
    llama.assert_refused(f"{name} is a link to ../../blobs/0123, which does not exist")


FILE_FAULTS = {
    "empty": (lambda content: b"", "truncated"),
    "cut in the header": (lambda content: content[:100], "ends inside its header"),
    "cut in the data": (lambda content: content[:-1], "truncated"),
    "trailing bytes": (lambda content: content + b"\0", "too long"),
    "huge header": (lambda content: b"\xff" * 8 + content[8:], "the limit is 100000000"),
    "web page": (lambda content: b"<!DOCTYPE html><html></html>", "not a safetensors file"),
    "LFS pointer": (lambda content: b"version 1\noid sha256:00\nsize 9\n", "git lfs pull"),
    "not JSON": (lambda content: content[:8] + b"[" + content[9:], "damaged safetensors header"),
    "no header": (lambda content: bytes(8), "damaged safetensors header"),
    "no tensors": (lambda content: struct.pack("<Q", 2) + b"{}", "holds no tensors"),
}


@pytest.mark.parametrize(("damage", "cause"), FILE_FAULTS.values(), ids=FILE_FAULTS)
def test_damaged_file(llama, damage, cause):
    llama.weights.write_bytes(damage(llama.weights.read_bytes()))
    llama.assert_refused(cause)


@pytest.mark.parametrize(
    ("lie", "cause"),
    [
        ({"data_offsets": [4, 196]}, "overlaps another"),
        ({"data_offsets": [2**62, 2**62 + 192]}, "follows a gap"),
        ({"data_offsets": [192, 0]}, "not a start and an end"),
        ({"data_offsets": [-192, 0]}, "not a start and an end"),
        ({"data_offsets": [2**64, 2**64 + 192]}, "not a start and an end"),
        ({"data_offsets": None}, "not a start and an end"),
        ({"shape": [47]}, "needs 188 bytes, but its offsets span 192"),
        ({"shape": [2**62 + 48]}, "impossible"),
        ({"shape": [-48]}, "impossible"),
        ({"shape": [1] * 8 + [48]}, "at most 8"),
        ({"shape": [6, 8]}, "has the shape [6, 8], but config.json calls for [48]"),
        ({"dtype": "I32"}, "has the type I32"),
        ({"dtype": "F4"}, "the type F4 is not supported"),
        ({"dtype": 32}, "dtype"),
    ],
    ids=str,
)
def test_lying_header(llama, lie, cause):
    header, data = llama.read()
    header[NORM] |= lie
    llama.write(header, data)
    llama.assert_refused(cause)


def test_seeded_header_damage_is_refused_or_harmless(llama):
    sound = llama.weights.read_bytes()
    header_end = 8 + struct.unpack_from("<Q", sound)[0]
    expected = llama.score()
    for seed in range(60):
        rng = random.Random(seed)
        content = bytearray(sound)
        content[rng.randrange(header_end)] = rng.choice(b'0123456789-e[]{},:"\0\xff')
        llama.weights.write_bytes(content)
        result = llama.run()
        if result.returncode == 0:
            assert json.loads(result.stdout)["perplexity"] == expected, seed
        else:
            assert result.returncode == 1, (seed, result.stderr)
            assert result.stderr.splitlines()[-1].startswith("shoal: "), (seed, result.stderr)


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("llama", {"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ("llama", {"num_hidden_layers": 1}, "has the tensor model.layers.1."),
        ("llama", {"intermediate_size": 64}, "[72, 48], but config.json calls for [64, 48]"),
        ("llama", {"tie_word_embeddings": True}, "but they differ"),
        ("llama3", {"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ("llama-linear", {"mlp_bias": False}, "down_proj.bias, which config.json does not"),
        ("gpt2", {"n_positions": 1024}, "transformer.wpe.weight has the shape [512, 40]"),
        ("mixtral", {"num_local_experts": 4}, "gate.weight has the shape [8, 48], but"),
        (
            "granite-moe",
            {"intermediate_size": 16},
            "[8, 64, 64], but config.json calls for [8, 32,",
        ),
        ("qwen3-moe", {"mlp_only_layers": []}, "lacks the tensor model.layers.1.mlp.gate.weight"),
        ("deepseek-v3", {"num_nextn_predict_layers": 0}, "has the tensor model.layers.3.enorm"),
        ("deepseek-v3", {"n_shared_experts": 0}, "has the tensor model.layers.1.mlp.shared_"),
        ("deepseek-v3", {"q_lora_rank": None}, "lacks the tensor model.layers.0.self_attn.q_proj"),
        (FP8, {"quantization_config": None}, "has the type F8_E4M3"),
        (FP8, {"quantization_config": {"quant_method": "fp8"}}, "[128, 128] calls for"),
        ("llama", {"model_type": "mamba"}, '"mamba" is not supported'),
        ("llama", {"rope_scaling": {"type": "dynamic"}}, '"dynamic" is not supported'),
    ],
    ids=str,
)
def test_config_that_does_not_fit(copy_model, name, keys, cause):
    model = copy_model(name)
    model.edit_json("config.json", lambda config: config.update(keys))
    model.assert_refused(cause)


@pytest.mark.parametrize("options", [[], ["--quant", "q4_0"]], ids=str)
@pytest.mark.parametrize(
    ("name", "tensor", "value"),
    [
        ("llama", NORM, struct.pack("<f", float("nan"))),
        ("llama", UP, struct.pack("<f", float("nan"))),
        ("qwen2", UP, b"\x00\x7c"),
        ("mistral", UP, b"\x80\xff"),
        (FP8, FP8_UP, b"\xff"),
    ],
    ids=["F32 norm", "F32", "F16", "BF16", "FP8"],
)
def test_weight_that_is_not_finite(copy_model, name, tensor, value, options):
    model = copy_model(name)
    model.set_last_value(tensor, value)
    model.assert_refused(f"{tensor} holds a NaN or an infinity", *options)


def test_weight_too_large_to_quantise(llama):
    llama.set_last_value(UP, struct.pack("<f", 1e30))
    llama.assert_refused("too large for q8_0", "--quant", "q8_0")


def test_weights_missing_or_not_a_file(llama):
    llama.weights.rename(llama.folder / "pytorch_model.bin")
    llama.assert_refused("converted to safetensors")
    os.mkfifo(llama.weights)
    llama.assert_refused("not a regular file")


@pytest.mark.parametrize("name", [f"../{SHARD}", f"a/../../{SHARD}", "{parent}/" + SHARD, "", 7])
def test_index_name_outside_the_folder(copy_model, name):
    model = copy_model("llama-linear")
    shutil.copy(model.folder / SHARD, model.folder.parent)
    name = name.format(parent=model.folder.parent) if isinstance(name, str) else name
    model.edit_json(INDEX, lambda index: index["weight_map"].update({NORM: name}))
    model.assert_refused("file inside the model's folder")


def test_index_that_disagrees_with_its_shards(copy_model):
    model = copy_model("llama-linear")
    model.edit_json(INDEX, lambda index: index["weight_map"].update(ghost=SHARD))
    model.assert_refused(f"puts the tensor ghost in {SHARD}, which lacks it")
    shutil.copy(model.folder / SHARD, model.folder / "twin.safetensors")
    model.edit_json(INDEX, lambda index: index["weight_map"].update(ghost="twin.safetensors"))
    model.assert_refused("is in both")
    (model.folder / SHARD).unlink()
    model.assert_refused(f"{SHARD}: No such file")
    model.edit_json(INDEX, dict.clear)
    model.assert_refused("weight_map")


EXPORTS = {
    "tied twice": lambda tensors: tensors | {"lm_head.weight": tensors[EMBEDDING]},
    "tied as the head": lambda tensors: {
        name.replace(EMBEDDING, "lm_head.weight"): value for name, value in tensors.items()
    },
    "base model": lambda tensors: {
        name.removeprefix("model."): value for name, value in tensors.items()
    },
    "saved frequencies": lambda tensors: (
        tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": ("F32", [16], bytes(64))}
    ),
}


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_model_exported_another_way_is_the_same(copy_model, export):
    model = copy_model("llama3")
    expected = model.score()
    model.write_tensors(export(model.read_tensors()))
    assert model.score() == expected
    first, second = model.packs()
    assert first.stat().st_size == second.stat().st_size


def fuse_mixtral(tensors):
    fused = {name: value for name, value in tensors.items() if ".experts." not in name}
    for layer in range(2):
        stem = f"model.layers.{layer}.block_sparse_moe.experts"
        for name, shape, words in [
            ("gate_up_proj", [8, 80, 48], ["w1", "w3"]),
            ("down_proj", [8, 48, 40], ["w2"]),
        ]:
            parts = (tensors[f"{stem}.{i}.{word}.weight"][2] for i in range(8) for word in words)
            fused[f"{stem}.{name}"] = ("BF16", shape, b"".join(parts))
    return {name.replace("block_sparse_moe", "mlp"): value for name, value in fused.items()}


def rename_granite(tensors):
    for old, new in [
        ("input_linear.weight", "experts.gate_up_proj"),
        ("output_linear.weight", "experts.down_proj"),
        ("router.layer", "router"),
    ]:
        tensors = {name.replace(old, new): value for name, value in tensors.items()}
    return tensors


@pytest.mark.parametrize(
    ("name", "export"), [("mixtral", fuse_mixtral), ("granite-moe", rename_granite)]
)
def test_experts_under_the_names_of_transformers_5_are_the_same(copy_model, name, export):
    model = copy_model(name)
    expected = model.score()
    model.write_tensors(export(model.read_tensors()))
    assert model.score() == expected


def test_experts_of_two_types_need_quant(copy_model):
    model = copy_model("mixtral")
    tensors = model.read_tensors()
    name = "model.layers.1.block_sparse_moe.experts.6.w2.weight"
    model.write_tensors(tensors | {name: ("F16", *tensors[name][1:])})
    model.assert_refused(f"{name} is F16; give them one with --quant")
    model.score("--quant", "q8_0")


def test_fp8_scales_that_are_damaged_or_missing(copy_model):
    model = copy_model(FP8)
    scales = f"{FP8_UP}_scale_inv"
    model.set_last_value(scales, b"\xc0\x7f")
    model.assert_refused(f"{FP8_UP} holds a NaN or an infinity")
    tensors = model.read_tensors()
    del tensors[scales]
    model.write_tensors(tensors)
    model.assert_refused(f"F8_E4M3 with {scales}")


def test_processes_that_start_together_build_once(llama):
    (llama.cache / "packs").mkdir(parents=True)
    with (llama.cache / "packs" / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes = [subprocess.Popen(llama.command, **pipes) for _ in range(3)]
        for process in processes:
            assert any("waiting for another process" in line for line in process.stderr)
    outputs, logs = zip(*(process.communicate(timeout=120) for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert len(set(outputs)) == 1
    assert "".join(logs).count("building a pack") == 1
    assert len(llama.packs()) == 1


def test_damaged_pack_gives_no_figure_and_is_rebuilt(llama):
    expected = llama.score()
    with llama.packs()[0].open("r+b") as pack:
        pack.seek(100_000)
        pack.write(b"damage")
    llama.assert_refused("are damaged")
    assert llama.score() == expected


def test_cache_limit_removes_older_packs(llama):
    llama.score()
    llama.score("--quant", "q8_0", "--cache-limit", "1G")
    assert len(llama.packs()) == 2
    llama.score("--quant", "q4_0", "--cache-limit", "200K")
    assert len(llama.packs()) == 2
    assert sum(pack.stat().st_size for pack in llama.packs()) <= 200 * 1024


def test_full_disk(llama, small_disk):
    llama.command = small_disk(llama.cache, "128k") + llama.command
    llama.assert_refused("No space left on device; the packed weights need")
    assert llama.score("--quant", "q4_0") > 1


@pytest.mark.full
def test_checkpoint_with_as_many_files_and_tensors_as_deepseek_v3(copy_model):
    model = copy_model(FP8)
    stem = "model.layers.1."
    tensors = model.read_tensors()
    layer = {name.removeprefix(stem): tensors[name] for name in tensors if name.startswith(stem)}
    tensors = {name: value for name, value in tensors.items() if ".layers." not in name}
    layer["mlp.gate.weight"] = ("BF16", [256, 80], bytes(256 * 80 * 2))
    layer["mlp.gate.e_score_correction_bias"] = ("F32", [256], bytes(256 * 4))
    for name in [name for name in layer if ".experts.0." in name]:
        layer |= {name.replace(".0.", f".{i}."): layer[name] for i in range(256)}
    tensors |= {f"model.layers.{i}.{name}": layer[name] for i in range(59) for name in layer}
    assert len(tensors) > 91_000
    names, weight_map = list(tensors), {}
    model.weights.unlink()
    for shard in range(163):
        own = names[shard * len(names) // 163 : (shard + 1) * len(names) // 163]
        model.weights = model.folder / f"model-{shard + 1:05}-of-000163.safetensors"
        model.write_tensors({name: tensors[name] for name in own})
        weight_map |= dict.fromkeys(own, model.weights.name)
    (model.folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    keys = {"num_hidden_layers": 58, "first_k_dense_replace": 0, "n_routed_experts": 256}
    model.edit_json("config.json", lambda config: config.update(keys))
    assert model.score() > 1
