"""Writes a shape as a Hugging Face folder with random weights, which shoal can serve."""

import functools
import itertools
import json
import math
import shutil
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.programs import note
from bench.shapes import HEAD_DIM, Shape, Tensor

# So few letters that tokens come out about as long as real ones. Digits never merge.
MERGING_LETTERS = "Ġetaoin"

Values = Callable[[Tensor], NDArray[np.uint16]]  # As BF16.
VALUE_BYTES = {"F16": 2, "BF16": 2, "I32": 4}


@dataclass(frozen=True)
class Stored:
    """A tensor of a safetensors file, whose values are made only as it is written."""

    name: str
    dtype: str
    dimensions: tuple[int, ...]
    make: Callable[[], NDArray[Any]]


def random_bf16(tensor: Tensor) -> NDArray[np.uint16]:
    """Bit patterns that depend on the name alone, scaled to keep activations near 1."""
    if len(tensor.dimensions) == 1:
        values = np.ones(tensor.dimensions, np.float32)
    else:
        generator = np.random.default_rng(zlib.crc32(tensor.checkpoint_name.encode()))
        values = generator.random(tensor.dimensions, np.float32)
        values -= 0.5
        values *= math.sqrt(12 / tensor.dimensions[1])
    return np.ascontiguousarray(values.view(np.uint16)[..., 1::2])


@functools.cache
def _f16_by_bf16() -> NDArray[np.float16]:
    floats = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    with np.errstate(all="ignore"):
        return floats.astype(np.float16)


def _write_safetensors(tensors: list[Stored], path: Path) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor in tensors:
        end = offset + VALUE_BYTES[tensor.dtype] * math.prod(tensor.dimensions)
        header[tensor.name] = {
            "dtype": tensor.dtype,
            "shape": tensor.dimensions,
            "data_offsets": [offset, end],
        }
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            tensor.make().tofile(file)


def stored_halves(tensor: Tensor, stored_type: str, values: Values) -> Stored:
    def make() -> NDArray[Any]:
        return _f16_by_bf16()[values(tensor)] if stored_type == "f16" else values(tensor)

    return Stored(tensor.checkpoint_name, stored_type.upper(), tensor.dimensions, make)


def _byte_tokens() -> list[str]:
    """Byte-level BPE spells printable bytes as themselves, and the rest from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    return [chr(code) for code in (*printable, *range(0x100, 0x200 - len(printable)))]


def _vocabulary_and_merges(shape: Shape) -> tuple[list[str], list[str]]:
    spellings = (
        "".join(letters)
        for length in itertools.count(2)
        for letters in itertools.product(MERGING_LETTERS, repeat=length)
    )
    words = list(itertools.islice(spellings, shape.vocab_size - shape.special_tokens - 256))
    # As in real vocabularies with more merges than tokens, a word may form in several ways.
    splits = (
        (rank, cut)
        for cut in range(1, len(words[-1]))
        for rank, word in enumerate(words)
        if cut < len(word)
    )
    merges = [
        f"{words[rank][:-cut]} {words[rank][-cut:]}"
        for rank, cut in sorted(itertools.islice(splits, shape.merges))
    ]
    return _byte_tokens() + words, merges


def tokenizer(shape: Shape) -> dict[str, Any]:
    """A tokenizer.json with the real model's counts of tokens and merges."""
    tokens, merges = _vocabulary_and_merges(shape)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": f"<|special_{token}|>", "special": True, **plain}
            for token in range(len(tokens), shape.vocab_size)
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {text: token for token, text in enumerate(tokens)},
            "merges": merges,
        },
    }


def llama_config(shape: Shape) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.mlp_size,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": HEAD_DIM,
        "max_position_embeddings": shape.context,
        "rms_norm_eps": 1e-5,
        "rope_theta": shape.rope_theta,
        "tie_word_embeddings": True,
        "vocab_size": shape.vocab_size,
        "eos_token_id": shape.vocab_size - 1,
    }


def write_folder(folder: Path, shape: Shape, config: dict[str, Any], tensors: list[Stored]) -> None:
    """Whole or not at all."""
    note(f"writing {folder}")
    partial = folder.with_name(folder.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    for name, content in (("config.json", config), ("tokenizer.json", tokenizer(shape))):
        (partial / name).write_text(json.dumps(content, indent=2, ensure_ascii=False), "utf-8")
    _write_safetensors(tensors, partial / "model.safetensors")
    partial.rename(folder)


def write_checkpoint(
    folder: Path, shape: Shape, config: dict[str, Any], stored_type: str, values: Values
) -> None:
    tensors = [stored_halves(tensor, stored_type, values) for tensor in shape.tensors()]
    write_folder(folder, shape, config, tensors)


def checkpoint_folder(models: Path, shape: Shape, weight_type: str) -> Path:
    """The folder from which shoal gets the type, made if missing. It quantises BF16 at load."""
    stored_type = "f16" if weight_type == "f16" else "bf16"
    folder = models / f"{shape.name}-{stored_type}"
    if not folder.exists():
        write_checkpoint(folder, shape, llama_config(shape), stored_type, random_bf16)
    return folder
