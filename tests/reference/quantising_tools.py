"""Drives each format's own package, for make_quantised_models.py.

A tool takes the folder of a float model, and writes the quantised one into another. It returns the
quantised weights as [outputs, inputs] in float32, from the package's own dequantising code.
"""

import importlib.util
import json
import os
import re
import shutil
import sys
import types
from pathlib import Path
from unittest import mock

import torch
from make_tiny_mixtures import ROUTER
from make_tiny_models import VOCAB_SIZE, write_json, write_weights
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

Weights = dict[str, torch.Tensor]


def skip_top_level(package: str) -> None:
    """AutoGPTQ's and AutoAWQ's model classes need transformers 4; their layers do not."""
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def module_tree(source: Path) -> torch.nn.Module:
    """The checkpoint's tensors as modules. Transformers 5 has no Linear for an expert."""
    root = torch.nn.Module()
    for name, value in load_file(source / "model.safetensors").items():
        *path, leaf = name.split(".")
        module = root
        for depth, part in enumerate(path, 1):
            if not hasattr(module, part):
                is_linear = depth == len(path) and re.search(r"proj|^w\d$|lm_head", part)
                module.add_module(part, torch.nn.Linear(1, 1, False) if is_linear else type(root)())
            module = getattr(module, part)
        setattr(module, leaf, torch.nn.Parameter(value, requires_grad=False))
        if leaf == "weight" and isinstance(module, torch.nn.Linear):
            module.out_features, module.in_features = value.shape
    return root


def layer_linears(tree: torch.nn.Module) -> list[tuple[str, torch.nn.Linear]]:
    return [
        (name, module)
        for name, module in tree.named_modules()
        if isinstance(module, torch.nn.Linear) and ".layers." in name
    ]


def save_tree(tree: torch.nn.Module, source: Path, folder: Path, **config_keys: dict) -> None:
    write_weights(folder, {k: v.contiguous() for k, v in tree.state_dict().items()}, 1)
    config = json.loads((source / "config.json").read_text())
    write_json(folder / "config.json", config | config_keys)


def gptqmodel(source: Path, folder: Path, **settings: object) -> Weights:
    """The whole pipeline: load, calibrate, quantise, save, and load again."""
    os.environ.update(GPTQMODEL_DISABLE_PACK_EXT="1", GPTQMODEL_CPU_WORKERS="2")
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(**settings, device="cpu", offload_to_disk=False, pack_impl="original")
    model = GPTQModel.load(str(source), config, dtype=torch.float16)
    samples = torch.randint(VOCAB_SIZE - 2, (4, 256)).tolist()
    calibration = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples]
    model.quantize(calibration, backend=BACKEND.GPTQ_TORCH)
    saved = source / "saved"
    model.save(str(saved))
    for name in ("config.json", "quantize_config.json", "model.safetensors"):
        shutil.copy(saved / name, folder)
    model = GPTQModel.load(str(saved), device="cpu", backend=BACKEND.GPTQ_TORCH, dtype=torch.half)
    weights = {}
    for name, module in model.model.named_modules():
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()
            dequantise = next(c for c in type(module).mro() if c.__name__ == "PackableQuantLinear")
            weights[f"{name}.weight"] = dequantise.dequantize_weight(module).T
    return weights


def autogptq(source: Path, folder: Path, bits: int, group_size: int, desc_act: bool) -> Weights:
    """As version 0.7 does it: every layer gets a bias, and the settings a file of their own."""
    skip_top_level("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    tree, weights = module_tree(source), {}
    for name, linear in layer_linears(tree):
        inputs = linear.in_features
        solver = GPTQ(linear)
        solver.quantizer.configure(bits, perchannel=True, sym=False)
        solver.add_batch(torch.randn(512, inputs) * (0.5 + torch.rand(inputs)), None)
        with mock.patch("torch.cuda.synchronize"):
            factors = solver.fasterquant(group_size=group_size, actorder=desc_act)
        packed = QuantLinear(bits, group_size, inputs, linear.out_features, bias=True)
        packed.pack(linear, *factors)
        tree.set_submodule(name, packed)
        with mock.patch.dict(packed._buffers, scales=packed.scales.float(), bias=None):
            weights[f"{name}.weight"] = packed(torch.eye(inputs)).T
    save_tree(tree, source, folder)
    settings = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": False}
    write_json(folder / "quantize_config.json", settings)
    return weights


def autoawq(source: Path, folder: Path, group_size: int, side_file: bool = False) -> Weights:
    """Its rounding and its packing, without the search for activation scales."""
    skip_top_level("awq")
    sys.modules["awq.utils.calib_data"] = sys.modules["awq.quantize.scale"] = mock.Mock()
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    tree, weights = module_tree(source), {}
    rounding = types.SimpleNamespace(w_bit=4, group_size=group_size, zero_point=True)
    for name, linear in layer_linears(tree):
        linear.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(
            rounding, linear.weight.data.half()
        )
        packed = WQLinear_GEMM.from_linear(linear, 4, group_size, False, scales.T, zeros.T)
        tree.set_submodule(name, packed)
        parts = packed.qweight, packed.qzeros, packed.scales.float()
        weights[f"{name}.weight"] = dequantize_gemm(*parts, 4, group_size).T
    if side_file:
        save_tree(tree, source, folder)
        settings = {"zero_point": True, "q_group_size": group_size, "w_bit": 4, "version": "GEMM"}
        write_json(folder / "quant_config.json", settings)
    else:
        settings = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
        save_tree(tree, source, folder, quantization_config=settings | {"zero_point": True})
    return weights


def observe(linear: torch.nn.Linear) -> None:
    """What llm-compressor's min-max observer would do."""
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments, values = linear.quantization_scheme.weights, linear.weight.data.float()
    if hasattr(linear, "weight_g_idx"):
        linear.weight_g_idx.copy_(torch.randperm(linear.in_features) // arguments.group_size)
        values = values[:, linear.weight_g_idx.argsort()]
    block = arguments.block_structure or {
        "tensor": list(values.shape),
        "channel": [1, linear.in_features],
        "group": [1, arguments.group_size],
    }.get(arguments.strategy)
    low, high = (
        sign * torch.nn.functional.max_pool2d(sign * values[None], block, ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    scales, zeros = calculate_qparams(low, high, arguments)
    linear.weight_scale.copy_(scales.reshape(linear.weight_scale.shape))
    if hasattr(linear, "weight_zero_point"):
        linear.weight_zero_point.copy_(zeros.reshape(linear.weight_scale.shape))
    if hasattr(linear, "input_scale"):
        linear.input_scale.fill_(0.05)


def compressed_tensors(source: Path, folder: Path, *groups: dict, ignore: tuple = ()) -> Weights:
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    tree = module_tree(source)
    schemes = {f"group_{i}": {"targets": ["Linear"]} | group for i, group in enumerate(groups)}
    config = QuantizationConfig(config_groups=schemes, ignore=["lm_head", *ignore])
    apply_quantization_config(tree, config)
    linears = {n: m for n, m in layer_linears(tree) if hasattr(m, "quantization_scheme")}
    for linear in linears.values():
        observe(linear)
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    save_tree(tree, source, folder)
    compressor.update_config(str(folder))
    for linear in linears.values():
        linear.weight_scale.data = linear.weight_scale.data.float()
    compressor.decompress_model(tree)
    return {f"{name}.weight": linear.weight.data for name, linear in linears.items()}


def bitsandbytes(source: Path, folder: Path, **settings: object) -> Weights:
    """Through transformers, as people do."""
    from bitsandbytes import functional

    config = BitsAndBytesConfig(**settings)
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, dtype="auto", device_map="cpu"
    )
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    weights = {}
    for name, value in model.named_parameters():
        assert not ROUTER.search(name)
        if getattr(value, "quant_state", None) is not None:
            value.quant_state.dtype = torch.float32
            weights[name] = functional.dequantize_4bit(value.data, value.quant_state)
        elif getattr(value, "SCB", None) is not None:
            weights[name] = functional.int8_vectorwise_dequant(value.data, value.SCB)
    return weights
