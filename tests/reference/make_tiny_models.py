"""Writes tests/data/models: tiny random checkpoints, and transformers' float32 logits for each.

Needs torch and transformers. Each config.json is written as spelled here, then read back by
transformers, so the references also pin down its defaults and its older spellings.
"""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM

MODELS_DIR = Path(__file__).resolve().parents[1] / "data" / "models"
MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("Ġ", "a"), ("e", "r"), ("o", "n")]
BOS, EOS = "<|begin|>", "<|end|>"
VOCAB_SIZE = 256 + len(MERGES) + 2

# Long enough to cross nine KV blocks and two attention tiles; rows on each side of the edges.
TOKEN_COUNT = 300
POSITIONS = sorted({*range(0, TOKEN_COUNT, 9), 1, 31, 32, 44, 46, 70, 127, 128, 255, 256, 299})

COMMON = {"vocab_size": VOCAB_SIZE, "bos_token_id": VOCAB_SIZE - 2, "eos_token_id": VOCAB_SIZE - 1}
LLAMA_LIKE = COMMON | {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
LLAMA = LLAMA_LIKE | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
GPT2 = COMMON | {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_layer": 2}


@dataclass
class Variant:
    dtype: torch.dtype
    config: dict
    shard_count: int = 1
    adds_bos: bool = False
    bare_names: bool = False  # As the first GPT-2 files: no prefix, and the causal mask stored.
    generation: dict = field(default_factory=dict)


VARIANTS = {
    "llama": Variant(torch.float32, LLAMA),
    "llama3": Variant(
        torch.bfloat16,
        LLAMA
        | {
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "tie_word_embeddings": True,
            "rms_norm_eps": 0.01,
            "rope_theta": 500000,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 128,
            },
        },
        adds_bos=True,
        generation={"do_sample": True, "temperature": 0.6, "top_p": 0.9},
    ),
    "llama-linear": Variant(
        torch.float16,
        LLAMA
        | {
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "head_dim": 40,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_scaling": {"type": "linear", "factor": 4},
        },
        shard_count=3,
    ),
    "llama-yarn": Variant(
        torch.bfloat16,
        LLAMA
        | {
            "num_attention_heads": 2,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 2000.0,
                "factor": 32.0,
                "original_max_position_embeddings": 128,
                "beta_fast": 8,
                "beta_slow": 2,
                "mscale": 1.0,
                "mscale_all_dim": 0.6,
                "truncate": False,
            },
        },
    ),
    "mistral": Variant(
        torch.bfloat16,
        LLAMA_LIKE
        | {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 45},
    ),
    "qwen2": Variant(
        torch.float16,
        LLAMA_LIKE
        | {
            "model_type": "qwen2",
            "architectures": ["Qwen2ForCausalLM"],
            "use_sliding_window": True,
            "sliding_window": 150,
            "max_window_layers": 1,
            "rope_theta": 1000000.0,
            "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024},
        },
    ),
    "qwen3": Variant(
        torch.bfloat16,
        LLAMA_LIKE
        | {
            "model_type": "qwen3",
            "architectures": ["Qwen3ForCausalLM"],
            "num_key_value_heads": 1,
            "head_dim": 80,
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 70,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
        },
    ),
    "gpt2": Variant(torch.float32, GPT2 | {"n_embd": 40, "n_head": 2, "n_positions": 512}),
    "gpt2-bare": Variant(
        torch.float16,
        GPT2
        | {
            "n_embd": 36,
            "n_head": 6,
            "n_inner": 100,
            "n_positions": 300,
            "scale_attn_weights": False,
            "scale_attn_by_inverse_layer_idx": True,
        },
        bare_names=True,
    ),
}


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    path.write_text(json.dumps(value, indent=indent, ensure_ascii=False) + "\n", encoding="utf-8")


def write_tokenizer(folder: Path, adds_bos: bool) -> None:
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in MERGES]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, EOS])
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A", special_tokens=[(BOS, tokenizer.token_to_id(BOS))]
        )
    (folder / "tokenizer.json").write_text(tokenizer.to_str() + "\n", encoding="utf-8")


def random_tensor(name: str, shape: torch.Size, rng: np.random.Generator) -> np.ndarray:
    """Far from transformers' own start, where norms of 1 and biases of 0 would hide faults."""
    noise = rng.standard_normal(shape)
    if name.endswith(".bias"):
        return 0.3 * noise
    if len(shape) == 1:
        return 1 + 0.25 * noise
    inputs = shape[0] if ".c_" in name else shape[1]  # GPT-2's Conv1D is stored transposed.
    is_table = any(part in name for part in ("embed_tokens", "wte", "wpe", "lm_head"))
    return noise * (2 if is_table else 1) / np.sqrt(inputs)


def random_weights(folder: Path, variant: Variant, rng: np.random.Generator) -> dict:
    config = AutoConfig.from_pretrained(folder)
    parameters = AutoModelForCausalLM.from_config(config).named_parameters()
    tensors = {
        name: torch.from_numpy(random_tensor(name, value.shape, rng)).to(variant.dtype)
        for name, value in parameters
    }
    if variant.bare_names:
        tensors = {name.removeprefix("transformer."): value for name, value in tensors.items()}
        for layer in range(config.n_layer):
            mask = torch.ones(1, 1, config.n_positions, config.n_positions, dtype=torch.bool)
            tensors[f"h.{layer}.attn.bias"] = mask.tril()
    return tensors


def write_weights(folder: Path, tensors: dict, shard_count: int) -> None:
    if shard_count == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    files = [f"model-{i + 1:05}-of-{shard_count:05}.safetensors" for i in range(shard_count)]
    weight_map = {name: files[i % shard_count] for i, name in enumerate(tensors)}
    for file in files:
        shard = {name: value for name, value in tensors.items() if weight_map[name] == file}
        save_file(shard, folder / file, {"format": "pt"})
    metadata = {"total_size": sum(value.nbytes for value in tensors.values())}
    index = {"metadata": metadata, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", index)


def write_reference(folder: Path, rng: np.random.Generator) -> None:
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not loading["missing_keys"], loading
    tokens = rng.integers(VOCAB_SIZE, size=TOKEN_COUNT).tolist()
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0, POSITIONS]
    write_json(folder / "reference.json", {"tokens": tokens, "positions": POSITIONS}, indent=None)
    logits.numpy().astype("<f4").tofile(folder / "reference_logits.f32")


def main() -> None:
    for name, variant in VARIANTS.items():
        folder = MODELS_DIR / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        rng = np.random.default_rng(list(name.encode()))
        write_json(folder / "config.json", variant.config)
        if variant.generation:
            write_json(folder / "generation_config.json", variant.generation)
        write_tokenizer(folder, variant.adds_bos)
        write_weights(folder, random_weights(folder, variant, rng), variant.shard_count)
        write_reference(folder, rng)


if __name__ == "__main__":
    main()
