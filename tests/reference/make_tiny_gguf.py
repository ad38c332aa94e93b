"""Writes tests/data/models/gguf: tiny random models, as llama.cpp's own tools make them.

    PYTHONPATH=llama.cpp:llama.cpp/gguf-py python tests/reference/make_tiny_gguf.py [NAME...]

It also needs llama-quantize and llama-gguf-split on the PATH. Each reference holds the logits that
transformers gives with the file's dequantised weights. Nothing here knows where the converter puts
a weight: a second conversion, of a model whose every weight is its own index, tells that.
"""

import logging
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import conversion.base
import convert_hf_to_gguf
import gguf
import numpy as np
import torch
from make_tiny_mixtures import (
    QUANTISED_MARGIN,
    QUANTISED_POSITIONS,
    Mixture,
    draw_tokens,
    load,
    publish,
    random_weights,
)
from make_tiny_models import (
    BOS,
    EOS,
    GPT2,
    LLAMA_LIKE,
    MODELS_DIR,
    VOCAB_SIZE,
    write_json,
    write_tokenizer,
    write_weights,
)

DENSE_POSITIONS = [0, 1, 15, 31, 32, 63, 90, 110, 127]
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


@dataclass
class Case:
    config: dict
    quantize: str = ""  # llama-quantize's type, then any PATTERN=TYPE. Without, as converted.
    convert: str = "--outtype f32"
    rewrite: Callable[[dict, dict], None] | None = None  # Into the form of another converter.
    split: str = ""  # llama-gguf-split's options.
    single_names: tuple[str, ...] = ()
    renames: tuple[tuple[str, str], ...] = ()
    generation: dict | None = None


def family(model_type: str, stem: str, **keys: object) -> dict:
    sizes = {"hidden_size": 64, "intermediate_size": 64, "rms_norm_eps": 0.01}
    names = {"model_type": model_type, "architectures": [f"{stem}ForCausalLM"]}
    return LLAMA_LIKE | sizes | names | keys


def number_experts(_: dict, tensors: dict) -> None:
    """As until April 2024."""
    for name in [name for name in tensors if "_exps" in name]:
        for expert, matrix in enumerate(tensors.pop(name)):
            tensors[name.replace("_exps", f".{expert}")] = matrix


def fuse_experts(_: dict, tensors: dict) -> None:
    """As --fuse-gate-up-exps, which the converter offers only for other architectures."""
    for name in [name for name in tensors if "gate_exps" in name]:
        halves = [tensors.pop(name), tensors.pop(name.replace("gate", "up"))]
        tensors[name.replace("gate", "gate_up")] = np.concatenate(halves, axis=1)


def join_kv_b(keys: dict, tensors: dict) -> None:
    """As until April 2025."""
    for name in [name for name in tensors if "attn_k_b" in name]:
        halves = [tensors.pop(name).swapaxes(1, 2), tensors.pop(name.replace("k_b", "v_b"))]
        whole = np.concatenate(halves, axis=1)
        tensors[name.replace("k_b", "kv_b")] = whole.reshape(-1, whole.shape[-1])
    for size in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        keys[size] = keys.pop(f"{size}_mla")
    keys["deepseek2.attention.head_count_kv"] = keys["deepseek2.attention.head_count"]


MIXTRAL = family("mixtral", "Mixtral", num_local_experts=4, num_experts_per_tok=2, rope_theta=1e6)
MIXTRAL_NAMES = {"single_names": ("w1", "w3", "w2"), "renames": ((".mlp.", ".block_sparse_moe."),)}
EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj")
SMALL_DEEPSEEK = family("deepseek_v3", "DeepseekV3") | {
    "num_attention_heads": 2,
    "first_k_dense_replace": 1,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 1,
    "moe_intermediate_size": 32,
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sigmoid",
}

CASES = {
    "llama": Case(
        family("llama", "Llama", hidden_size=256, intermediate_size=256, head_dim=32)
        | {
            "rope_theta": 500000,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 128,
            },
        },
        "Q4_K_M 0.attn_q=q3_k 0.attn_k=q2_k 0.attn_v=q6_k 0.attn_output=q5_0 0.ffn_gate=iq4_xs "
        "0.ffn_up=q4_k 0.ffn_down=q5_k 1.attn_q=q5_1 1.attn_k=iq4_nl 1.attn_v=f16 "
        "1.attn_output=q8_0 1.ffn_gate=q4_0 1.ffn_up=q4_1 1.ffn_down=q2_k",
        generation={"do_sample": True, "temperature": 0.6, "top_p": 0.9},
    ),
    "llama-fused": Case(
        family("llama", "Llama", head_dim=24, attention_bias=True, mlp_bias=True)
        | {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 2000.0,
                "factor": 32.0,
                "original_max_position_embeddings": 128,
                "beta_fast": 8,
                "beta_slow": 2,
                "attention_factor": 1.1,
                "truncate": False,
            }
        },
        "Q5_0",
        "--outtype f32 --fuse-qkv",
    ),
    "mistral-split": Case(
        family("mistral", "Mistral", sliding_window=None)
        | {"rope_scaling": {"type": "linear", "factor": 4}},
        "Q4_0",
        split="--split-max-tensors 12 --no-tensor-first-split",
    ),
    "qwen2": Case(
        family("qwen2", "Qwen2", tie_word_embeddings=True, rope_theta=1e6)
        | {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}},
        "Q4_1",
    ),
    "qwen3": Case(
        family("qwen3", "Qwen3", hidden_size=32, head_dim=16, tie_word_embeddings=True),
        convert="--outtype bf16",
    ),
    "gpt2": Case(
        GPT2
        | {"n_embd": 64, "n_head": 2, "n_positions": 128, "n_ctx": 128, "layer_norm_epsilon": 0.01},
        "Q4_0",
    ),
    "mixtral": Case(
        MIXTRAL | {"hidden_size": 256, "head_dim": 32},
        "Q4_K_M 0.ffn_up_exps=q6_k 1.ffn_gate_exps=q2_k",
        **MIXTRAL_NAMES,
    ),
    "mixtral-numbered": Case(MIXTRAL, "Q4_0", rewrite=number_experts, **MIXTRAL_NAMES),
    "qwen3-moe": Case(
        family("qwen3_moe", "Qwen3Moe", head_dim=16, num_experts=8, num_experts_per_tok=3)
        | {"moe_intermediate_size": 32, "norm_topk_prob": True},
        "Q4_0 ffn_down_exps=q5_1",
        rewrite=fuse_experts,
        single_names=EXPERT_NAMES,
    ),
    "granite-moe": Case(
        family("granitemoe", "GraniteMoe", intermediate_size=32, tie_word_embeddings=True)
        | {
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "embedding_multiplier": 1.5,
            "residual_multiplier": 0.6,
            "attention_multiplier": 0.2,
            "logits_scaling": 1.25,
        },
        "IQ4_NL",
        renames=(
            ("experts.gate_up_proj", "input_linear.weight"),
            ("experts.down_proj", "output_linear.weight"),
            ("router.", "router.layer."),
        ),
    ),
    "deepseek-v3": Case(
        SMALL_DEEPSEEK
        | {
            "n_routed_experts": 16,
            "num_experts_per_tok": 4,
            "n_group": 4,
            "topk_group": 2,
            "n_shared_experts": 2,
            "norm_topk_prob": True,
            "rope_scaling": {
                "type": "yarn",
                "factor": 32,
                "original_max_position_embeddings": 128,
                "mscale": 0.5,
                "mscale_all_dim": 0.5,
            },
        },
        "Q4_0 _shexp=q8_0",
        single_names=EXPERT_NAMES,
    ),
    "deepseek-kv-b": Case(SMALL_DEEPSEEK, "Q4_0", rewrite=join_kv_b, single_names=EXPERT_NAMES),
    "deepseek-lite": Case(
        {key: value for key, value in SMALL_DEEPSEEK.items() if key != "scoring_func"}
        | {"q_lora_rank": None, "hidden_size": 32, "tie_word_embeddings": True},
        convert="--outtype q8_0",
        single_names=EXPERT_NAMES,
    ),
}


def read_tensors(path: Path) -> dict:
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: np.array(gguf.dequantize(each.data, each.tensor_type)) for each in tensors}


def rewrite(path: Path, change: Callable[[dict, dict], None]) -> None:
    fields = gguf.GGUFReader(path).fields
    keys = {key: (field.contents(), *field.types) for key, field in fields.items()}
    tensors = read_tensors(path)
    change(keys, tensors)
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture")[0])
    for key, value in keys.items():
        if not key.startswith("GGUF."):
            writer.add_key_value(key, *value)
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(case: Case, tensors: dict, target: Path, *options: str) -> None:
    source = target.with_suffix("")
    source.mkdir()
    write_json(source / "config.json", case.config)
    if case.generation:
        write_json(source / "generation_config.json", case.generation)
    write_tokenizer(source, adds_bos=False)
    settings = {"bos_token": BOS, "eos_token": EOS, "chat_template": CHAT_TEMPLATE}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": None, "unk_token": None}
    write_json(source / "tokenizer_config.json", settings)
    write_weights(source, tensors, 1)
    arguments = ["", str(source), "--outfile", str(target), *case.convert.split(), *options]
    # It knows a splitting rule by the ids of a test text, so it knows only published tokenizers.
    rule = mock.patch.object(conversion.base.TextModel, "get_vocab_base_pre", return_value="gpt-2")
    with rule, mock.patch.object(sys, "argv", arguments):
        convert_hf_to_gguf.main()
    if case.rewrite:
        rewrite(target, case.rewrite)


def run(*command: object) -> None:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]


def quantize(case: Case, source: Path) -> Path:
    if not case.quantize:
        return source
    kind, *patterns = case.quantize.split()
    overrides = [word for pattern in patterns for word in ("--tensor-type", pattern)]
    target = source.with_name("quantised.gguf")
    run("llama-quantize", *overrides, source, target, kind, 1)
    return target


def dequantised(case: Case, tensors: dict, path: Path) -> dict:
    """The file's weights, under the names and in the order that `tensors` has."""
    sizes = [value.numel() for value in tensors.values()]
    assert sum(sizes) < 2**24

    def shaped(flat: torch.Tensor) -> dict:
        parts = zip(tensors.items(), flat.split(sizes), strict=True)
        return {name: part.reshape(value.shape).clone() for (name, value), part in parts}

    index_file = path.with_name("index.gguf")
    convert(case, shaped(torch.arange(sum(sizes)).float()), index_file, "--outtype", "f32")
    places = read_tensors(index_file)
    weights = np.full(sum(sizes), np.nan, np.float32)
    for name, values in read_tensors(path).items():
        if name != "rope_freqs.weight":
            weights[places[name].astype(int).ravel()] = values.ravel()
    assert np.isfinite(weights).all()
    return shaped(torch.from_numpy(weights))


def write_reference(folder: Path, model: torch.nn.Module, rng: np.random.Generator) -> None:
    if any(type(module).__name__.endswith("Router") for module in model.modules()):
        positions = QUANTISED_POSITIONS
        tokens, logits = draw_tokens(model, positions[-1] + 1, QUANTISED_MARGIN, rng)
    else:
        positions = DENSE_POSITIONS
        tokens = rng.integers(VOCAB_SIZE, size=positions[-1] + 1).tolist()
        logits = model(torch.tensor([tokens])).logits[0]
    write_json(folder / "reference.json", {"tokens": tokens, "positions": positions}, indent=None)
    logits[positions].numpy().astype("<f4").tofile(folder / "reference_logits.f32")


def write_case(name: str, case: Case, scratch: Path) -> None:
    folder = MODELS_DIR / "gguf" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    rng = np.random.default_rng(list(name.encode()))
    mixture = Mixture(torch.float32, case.config, case.single_names, case.renames)
    tensors = publish(random_weights(mixture, rng), mixture, None)
    convert(case, tensors, scratch / f"{name}.gguf")
    path = quantize(case, scratch / f"{name}.gguf")
    if case.split:
        run("llama-gguf-split", *case.split.split(), path, folder / "model")
    else:
        shutil.copy(path, folder / "model.gguf")
    write_reference(folder, load(mixture, dequantised(case, tensors, path)), rng)


def main() -> None:
    logging.basicConfig(level=logging.ERROR)
    torch.set_num_threads(1)
    with torch.no_grad():
        for name in sys.argv[1:] or CASES:
            with tempfile.TemporaryDirectory() as scratch:
                write_case(name, CASES[name], Path(scratch))


if __name__ == "__main__":
    main()
