"""GPTQ, AWQ, compressed-tensors and bitsandbytes checkpoints: their variants and refusals."""

import json
import struct
import subprocess

import pytest

from tests.cli.model_copy import Model

DOWN = "model.layers.1.mlp.down_proj"
FIRST = "model.layers.0.mlp.down_proj"
NF4 = "model.layers.0.mlp.up_proj.weight"
NF4_STATE = f"{NF4}.quant_state.bitsandbytes__nf4"


@pytest.fixture
def copy_model(shoal, tmp_path):
    return lambda name: Model(shoal, f"quantised/{name}", tmp_path)


def set_settings(model, **keys):
    """Wherever the model keeps them."""
    config = json.loads((model.folder / "config.json").read_text())
    if "quantization_config" in config:
        model.edit_json("config.json", lambda config: config["quantization_config"].update(keys))
    else:
        (side_file,) = model.folder.glob("quant*_config.json")
        model.edit_json(side_file.name, lambda settings: settings.update(keys))


def integers(values):
    return ("I32", [len(values)], struct.pack(f"<{len(values)}i", *values))


def replace(model, tensors):
    merged = model.read_tensors() | tensors
    model.write_tensors({name: value for name, value in merged.items() if value is not None})


def group(**weights):
    return {"config_groups": {"first": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("gptq", {"bits": 3}, 'weights of 3 bits ("bits") are not supported'),
        ("gptq", {"checkpoint_format": "marlin"}, '"marlin" is not supported'),
        ("gptq", {"format": "BitBLAS"}, '"BitBLAS" is not supported'),
        ("gptq", {"pack_dtype": "int16"}, '"int16" is not supported'),
        ("gptq", {"rotation": "hadamard"}, '"rotation" is not supported'),
        ("gptq", {"quant_method": "hqq"}, '"hqq" is not supported; gptq, awq'),
        ("gptq", {"quant_method": "fp8"}, "qweight, but no settings for its format"),
        ("gptq", {"group_size": 64}, "size of [1, 64] calls for"),
        ("gptq", {"group_size": -2}, '"group_size"'),
        ("gptq", {"dynamic": {str(i): {"group_size": i} for i in range(1, 9)}}, "at most 8 sizes"),
        ("autogptq", {"is_marlin_format": True}, "quantize_config.json: quantisation with"),
        ("awq", {"version": "GEMV"}, '"GEMV" is not supported; gemm is'),
        ("awq", {"w_bit": 8}, "4 bits are"),
        ("awq", {"backend": "llm-awq"}, '"llm-awq" is not supported'),
        ("ct-w8a8", {"format": "marlin-24"}, '"marlin-24" is not supported'),
        ("ct-w8a8", {"sparsity_config": {"format": "sparse-bitmask"}}, '"sparse-bitmask" is not'),
        ("ct-w8a8", {"transform_config": {"config_groups": {}}}, '"transform_config" is not'),
        ("ct-w8a8", group(num_bits=2), 'group "first": weights of 2 bits'),
        ("ct-w8a8", group(num_bits=4, type="float"), "8 bits are"),
        ("ct-w8a8", group(strategy="tensor_group"), '"tensor_group" is not supported'),
        ("ct-w8a8", group(block_structure=[0, 1]), "must be [rows, columns]"),
        ("bnb-fp4", {"bnb_4bit_quant_type": "af4"}, '"af4" is not supported'),
    ],
    ids=str,
)
def test_settings_that_are_refused(copy_model, name, keys, cause):
    model = copy_model(name)
    set_settings(model, **keys)
    model.assert_refused(cause)


def zeros(dtype, *shape):
    size = {"I64": 8, "I32": 4, "F32": 4, "F16": 2, "I16": 2}.get(dtype, 1)
    for length in shape:
        size *= length
    return (dtype, list(shape), bytes(size))


def sizes(rows, columns):
    return ("I64", [2], struct.pack("<2q", rows, columns))


TENSOR_FAULTS = {
    "no zeros": ("awq", f"{DOWN}.qzeros", None, f"lacks the tensor {DOWN}.qzeros"),
    "narrow words": ("awq", f"{DOWN}.qweight", zeros("I16", 128, 8), "only I32 is supported"),
    "gemv's shape": ("awq", f"{DOWN}.qweight", zeros("I32", 64, 16), "lacks the shape [64, 8]"),
    "no columns": ("awq", f"{DOWN}.qweight", zeros("I32", 0, 8), "64 rows and 0 columns"),
    "huge and empty": ("awq", f"{DOWN}.scales", zeros("F16", 0, 1 << 40), "1099511627776 rows"),
    "scalar scales": ("awq", f"{DOWN}.scales", zeros("F16"), "has 0 rows"),
    "whole scales": ("awq", f"{DOWN}.scales", zeros("I32", 2, 64), "only F32, F16 or BF16"),
    "NaN scales": ("awq", f"{DOWN}.scales", ("F16", [2, 64], b"\0\x7e" * 128), "holds a NaN"),
    "two forms": ("awq", f"{DOWN}.weight", zeros("F16", 64, 128), "in two forms"),
    "3 bits": ("autogptq", f"{DOWN}.qzeros", zeros("I32", 3, 6), "gives a weight 3 bits"),
    "group too high": ("autogptq", f"{DOWN}.g_idx", integers([3] * 160), "in the group 3, but"),
    "group below 0": ("autogptq", f"{DOWN}.g_idx", integers([-1] * 160), "in the group -1"),
    "few groups": ("autogptq", f"{DOWN}.g_idx", integers([0] * 128), "lacks the shape [16, 64]"),
    "a real bias": ("autogptq", f"{DOWN}.bias", ("F16", [64], b"\0\x3c" * 64), "not all zeros"),
    "a short bias": ("autogptq", f"{DOWN}.bias", zeros("F16", 8), "lacks the shape [64]"),
    "negative shape": ("ct-act-order", f"{DOWN}.weight_shape", sizes(-1, 128), "has from 1 to"),
    "more rows": ("ct-act-order", f"{DOWN}.weight_shape", sizes(65, 128), "lacks the shape [65"),
    "more columns": ("ct-act-order", f"{DOWN}.weight_shape", sizes(64, 256), "a weight 2 bits"),
    "long shape": ("ct-act-order", f"{DOWN}.weight_shape", zeros("I64", 3), "lacks the shape [2]"),
    "ct group": ("ct-act-order", f"{DOWN}.weight_g_idx", integers([9] * 128), "in the group 9"),
    "few zeros": ("ct-w4a16-w8a16", f"{DOWN}.weight_zero_point", zeros("I8", 64), "shape of"),
    "few scales": ("ct-w8a8", f"{DOWN}.weight_scale", zeros("F32", 63, 1), "are not the 64 by 1"),
    "GPU order": ("bnb-int8", "transformer.h.1.mlp.c_fc.weight_format", ("U8", [], b"\2"), "not 0"),
    "few row scales": ("bnb-int8", "transformer.h.1.mlp.c_fc.SCB", zeros("F32", 8), "shape [256]"),
    "other levels": ("bnb-nf4-nested", f"{NF4}.quant_map", zeros("F32", 16), "levels of nf4"),
    "few levels": ("bnb-nf4-nested", f"{NF4}.nested_quant_map", zeros("F32", 16), "shape [256]"),
    "no nested": ("bnb-nf4-nested", f"{NF4}.nested_absmax", None, "has the type U8"),
    "state not JSON": ("bnb-nf4-nested", NF4_STATE, ("U8", [3], b"[[["), NF4_STATE),
    "long state": ("bnb-nf4-nested", NF4_STATE, zeros("U8", 5000), "the limit is 4096"),
}


@pytest.mark.parametrize(
    ("name", "tensor", "value", "cause"), TENSOR_FAULTS.values(), ids=TENSOR_FAULTS
)
def test_tensor_that_is_refused(copy_model, name, tensor, value, cause):
    model = copy_model(name)
    replace(model, {tensor: value})
    model.assert_refused(cause)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"shape": [384, 129]}, "shape of [384, 129] calls for"),
        ({"shape": [128, 384]}, "but config.json calls for [384, 128]"),
        ({"shape": [1 << 62, 4]}, "has from 1 to"),
        ({"shape": None}, "must be [rows, columns]"),
        ({"blocksize": 0}, '"blocksize"'),
        ({"blocksize": 128}, "absmax lacks the shape [384]"),
        ({"nested_blocksize": None}, '"nested_blocksize" is missing'),
        ({"nested_offset": 1e300}, '"nested_offset" is missing or too large'),
        ({"quant_type": "fp4"}, "and not nf4"),
    ],
    ids=str,
)
def test_quant_state_that_is_refused(copy_model, keys, cause):
    model = copy_model("bnb-nf4-nested")
    text = json.dumps(json.loads(model.read_tensors()[NF4_STATE][2]) | keys).encode()
    replace(model, {NF4_STATE: ("U8", [len(text)], text)})
    model.assert_refused(cause)


def test_checkpoint_without_its_settings(copy_model):
    model = copy_model("autogptq")
    (model.folder / "quantize_config.json").unlink()
    model.assert_refused("but no settings for its format")


def test_settings_that_the_first_matrix_belies_are_corrected(copy_model):
    model = copy_model("autogptq")
    expected = model.score()
    set_settings(model, sym=True, desc_act=False)
    assert model.score() == expected


def test_settings_that_only_a_later_matrix_belies_are_refused(copy_model):
    model = copy_model("gptq")
    up = "model.layers.0.mlp.up_proj.qzeros"
    original = model.read_tensors()[up]
    replace(model, {up: zeros("I32", *original[1])})
    model.assert_refused(f'{up} is asymmetric, which the quantisation\'s settings deny; set "sym"')

    model = copy_model("autogptq")
    set_settings(model, desc_act=False)
    replace(model, {f"{FIRST}.g_idx": integers([k // 64 for k in range(160)])})
    model.assert_refused('set "desc_act" to true')


def test_gptq_from_before_g_idx(copy_model):
    model = copy_model("gptq")
    expected = model.score()
    replace(model, {name: None for name in model.read_tensors() if name.endswith(".g_idx")})
    assert model.score() == expected


def test_uneven_groups_keep_their_values_in_floats(copy_model):
    """Moving one column to a group with the same scales and zeros changes no weight."""
    model = copy_model("autogptq")
    tensors = model.read_tensors()
    for part in (f"{DOWN}.scales", f"{DOWN}.qzeros"):
        dtype, shape, data = tensors[part]
        replace(model, {part: (dtype, shape, data[: len(data) // 3] * 3)})
    expected = model.score("--quant", "f32")
    ids = list(struct.unpack("<160i", tensors[f"{DOWN}.g_idx"][2]))
    ids[ids.index(0)] = 1
    replace(model, {f"{DOWN}.g_idx": integers(ids)})
    assert model.score("--quant", "f32") == expected
    result = model.run()
    assert f"1 quantised matrices, such as {DOWN}.weight, have groups" in result.stderr
    assert json.loads(result.stdout)["perplexity"] == pytest.approx(expected, rel=0.05)


def test_plain_fp8_with_a_scale_for_each_tensor(copy_model):
    model = copy_model("ct-fp8-tensor")
    expected = model.score()
    settings = {"quant_method": "fp8", "activation_scheme": "static"}
    model.edit_json("config.json", lambda config: config.update(quantization_config=settings))
    scalars = {
        name: (dtype, [], data)
        for name, (dtype, _, data) in model.read_tensors().items()
        if name.endswith("_scale")
    }
    replace(model, scalars | {"model.layers.0.self_attn.k_scale": zeros("F32")})
    assert model.score() == expected


def test_old_compressed_tensors_with_zero_points_of_a_byte_each(copy_model):
    model = copy_model("ct-w4a16-w8a16")
    expected = model.score()
    name = f"{DOWN}.weight_zero_point"
    words = struct.unpack("<64I", model.read_tensors()[name][2])
    points = [(words[n // 8 * 8 + g] >> n % 8 * 4 & 15) - 8 for n in range(64) for g in range(8)]
    replace(model, {name: ("I8", [64, 8], struct.pack("512b", *points))})
    assert model.score() == expected


def test_side_file_is_in_the_fingerprint_only_where_it_is_used(copy_model):
    model = copy_model("gptq")
    model.score()
    (model.folder / "quantize_config.json").write_text("not even JSON")
    model.score()
    assert len(model.packs()) == 1

    model = copy_model("autogptq")
    before = model.score()
    set_settings(model, checkpoint_format="gptq_v2")
    assert model.score() != before
    assert len(model.packs()) == 3


def test_float_model_ignores_a_stray_side_file(shoal, tmp_path):
    model = Model(shoal, "llama", tmp_path)
    expected = model.score()
    for settings in ({"made_by": "another tool"}, {"bits": 4}):
        (model.folder / "quantize_config.json").write_text(json.dumps(settings))
        assert model.score() == expected
    assert len(model.packs()) == 1


def test_plan_follows_the_patterns_of_modules_that_stay_floats(shoal, copy_model):
    def plan(folder):
        result = subprocess.run([shoal, "plan", folder, "--json"], capture_output=True, check=True)
        return json.loads(result.stdout)

    model = copy_model("ct-experts-only")
    by_names = plan(model.folder)
    assert by_names["weight_type"] == "int4"
    patterns = ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"]
    set_settings(model, ignore=[*patterns, "re:(", "re:(.*)*(.*)*(.*)*[!?]"])
    assert plan(model.folder) == by_names
    set_settings(model, ignore=[])
    assert plan(model.folder)["weight_bytes"] < by_names["weight_bytes"]
