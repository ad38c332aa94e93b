"""Writes tests/data/models/quantised: tiny random models, as each format's own package saves them.

Beside each go the digest of its dequantised weights, and transformers' float32 logits with those.
Needs gptqmodel 7.7, auto-gptq 0.7.1, autoawq 0.2.9, bitsandbytes 0.51 and compressed-tensors 0.21.
That no longer writes act-order, so run `make_quantised_models.py ct-act-order` with 0.12.2.
"""

import hashlib
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import make_tiny_mixtures as mixtures
import numpy as np
import quantising_tools as tools
import torch
from make_tiny_mixtures import QUANTISED_MARGIN, QUANTISED_POSITIONS, Mixture
from make_tiny_models import (
    GPT2,
    LLAMA_LIKE,
    MODELS_DIR,
    VOCAB_SIZE,
    write_json,
    write_tokenizer,
    write_weights,
)

NEEDS_OLD_COMPRESSED_TENSORS = "ct-act-order"
SIZES = LLAMA_LIKE | {"hidden_size": 64, "intermediate_size": 128, "tie_word_embeddings": True}
MLP_NAMES = ("gate_proj", "up_proj", "down_proj")


def model(family: str, dtype: torch.dtype = torch.float16, **keys: object) -> Mixture:
    base = GPT2 | {"n_embd": 64, "n_head": 2, "n_positions": 64} if family == "gpt2" else SIZES
    config = base | {"model_type": family, "dtype": str(dtype).removeprefix("torch.")} | keys
    if family == "mixtral":
        return Mixture(dtype, config, ("w1", "w3", "w2"), ((".mlp.", ".block_sparse_moe."),))
    return Mixture(dtype, config, MLP_NAMES)


def deepseek(dtype: torch.dtype) -> Mixture:
    latent = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
    heads = {"num_attention_heads": 2, "qk_rope_head_dim": 32}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    routing = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    return model("deepseek_v3", dtype, **latent, **heads, **experts, **routing)


def scheme(bits: int, strategy: str, inputs: dict | None = None, **keys: object) -> dict:
    weights = {"num_bits": bits, "strategy": strategy} | keys
    return {"weights": weights, "input_activations": inputs}


def compressed(*groups: dict, ignore: tuple = ()) -> Callable:
    return lambda source, folder: tools.compressed_tensors(source, folder, *groups, ignore=ignore)


BF16 = torch.bfloat16
WIDE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 1}
STATIC = {"num_bits": 8, "strategy": "tensor"}
DYNAMIC = {"num_bits": 8, "strategy": "token", "dynamic": True}
FLOAT = {"type": "float"}
OVERRIDES = {r"+:.*\.down_proj": {"bits": 8, "group_size": 64}, r"-:.*\.1\..*\.o_proj": {}}
ACT_ORDER = {"bits": 4, "group_size": 32, "desc_act": True, "act_group_aware": False}
WHOLE_ROWS = {"group_size": -1, "act_group_aware": False}

CASES = {
    "gptq": (model("llama", **WIDE), partial(tools.gptqmodel, bits=4, group_size=128, sym=True)),
    "gptq-act-order": (
        model("qwen3", head_dim=32, tie_word_embeddings=False, vocab_size=288),
        partial(tools.gptqmodel, **ACT_ORDER, sym=False, lm_head=True, dynamic=OVERRIDES),
    ),
    "gptq-v2-8bit": (
        model("gpt2"),
        partial(tools.gptqmodel, **WHOLE_ROWS, bits=8, sym=False, format="gptq_v2"),
    ),
    "autogptq": (
        model("qwen2", intermediate_size=160),
        partial(tools.autogptq, bits=4, group_size=64, desc_act=True),
    ),
    "autogptq-mixtral": (
        model("mixtral", intermediate_size=64, num_local_experts=4),
        partial(tools.autogptq, bits=4, group_size=32, desc_act=True),
    ),
    "awq": (model("mistral"), partial(tools.autoawq, group_size=64, side_file=True)),
    "awq-deepseek": (deepseek(torch.float16), partial(tools.autoawq, group_size=32)),
    "awq-group-24": (
        model("llama", hidden_size=96, intermediate_size=96, num_hidden_layers=1, head_dim=48),
        partial(tools.autoawq, group_size=24),
    ),
    "ct-w4a16-w8a16": (
        model("llama", BF16),
        compressed(
            scheme(4, "group", group_size=16, symmetric=False) | {"targets": ["re:.*mlp.*_proj"]},
            scheme(8, "channel") | {"targets": ["re:.*self_attn.*_proj"]},
        ),
    ),
    NEEDS_OLD_COMPRESSED_TENSORS: (
        model("llama"),
        compressed(scheme(4, "group", group_size=32, actorder="group")),
    ),
    "ct-experts-only": (
        deepseek(BF16),
        compressed(
            scheme(4, "group", group_size=32),
            ignore=("re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj"),
        ),
    ),
    "ct-w8a8": (model("qwen2", BF16), compressed(scheme(8, "channel", DYNAMIC))),
    "ct-fp8-tensor": (model("llama"), compressed(scheme(8, "tensor", STATIC | FLOAT, **FLOAT))),
    "ct-fp8-channel-block": (
        model("llama", BF16),
        compressed(
            scheme(8, "channel", DYNAMIC | FLOAT, **FLOAT) | {"targets": ["re:.*self_attn.*_proj"]},
            scheme(8, "block", DYNAMIC | FLOAT, block_structure=[16, 64], **FLOAT)
            | {"targets": ["re:.*mlp.*_proj"]},
        ),
    ),
    "bnb-int8": (model("gpt2"), partial(tools.bitsandbytes, load_in_8bit=True)),
    "bnb-nf4-nested": (
        model("llama", BF16, **WIDE),
        partial(
            tools.bitsandbytes,
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
        ),
    ),
    # Rows of 96 weights, so blocks of 64 cross their ends.
    "bnb-fp4": (
        model("llama", BF16, intermediate_size=96),
        partial(tools.bitsandbytes, load_in_4bit=True, bnb_4bit_quant_storage=BF16),
    ),
}


def lift_rows(tensors: dict) -> None:
    """Groups with no negative weight get a zero point of 0, which GPTQ's version 1 wraps."""
    for name, value in tensors.items():
        if name.endswith("up_proj.weight"):
            value[3::16] = value[3::16].abs() / 2


def digest_of(weights: dict) -> str:
    """In the order of their names, and with no negative zero."""
    values = (weights[name].float().contiguous() + 0.0 for name in sorted(weights))
    return hashlib.sha256(b"".join(value.numpy().tobytes() for value in values)).hexdigest()


def write_reference(
    folder: Path, kind: Mixture, tensors: dict, weights: dict, rng: np.random.Generator
) -> None:
    values = {name: value.T if ".c_" in name else value for name, value in weights.items()}
    network = mixtures.load(kind, {k: v.contiguous() for k, v in (tensors | values).items()})
    count = QUANTISED_POSITIONS[-1] + 1
    if any(".experts." in name for name in tensors):
        tokens, logits = mixtures.draw_tokens(network, count, QUANTISED_MARGIN, rng)
    else:
        tokens = rng.integers(VOCAB_SIZE, size=count).tolist()
        logits = network(torch.tensor([tokens])).logits[0]
    reference = {"tokens": tokens, "positions": QUANTISED_POSITIONS}
    write_json(folder / "reference.json", reference | {"weights_sha256": digest_of(weights)}, None)
    logits[QUANTISED_POSITIONS].numpy().astype("<f4").tofile(folder / "reference_logits.f32")


def write_case(name: str) -> None:
    kind, tool = CASES[name]
    folder = MODELS_DIR / "quantised" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    rng = np.random.default_rng(list(name.encode()))
    torch.manual_seed(int(rng.integers(1 << 31)))
    tensors = mixtures.publish(mixtures.random_weights(kind, rng), kind, None)
    if name == "gptq-act-order":
        lift_rows(tensors)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch)
        write_json(source / "config.json", kind.config)
        write_tokenizer(source, adds_bos=False)
        write_weights(source, tensors, 1)
        weights = tool(source, folder)
    write_tokenizer(folder, adds_bos=False)
    write_reference(folder, kind, tensors, weights, rng)


def main() -> None:
    torch.set_num_threads(1)
    with torch.no_grad():
        for name in sys.argv[1:] or [n for n in CASES if n != NEEDS_OLD_COMPRESSED_TENSORS]:
            write_case(name)


if __name__ == "__main__":
    main()
