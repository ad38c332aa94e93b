"""Writes a shape as llama-quantize, GPTQ and AWQ would, for timing only.

Rounding a billion weights takes minutes for each type, so every matrix is a stretch of a small
pool. Speed depends on the types and sizes alone. Only GGUF needs the gguf package."""

import functools
import math
import os
import re
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.checkpoints import Stored, llama_config, stored_halves, write_folder
from bench.gguf_files import begin_llama, finish_llama, gguf_file
from bench.moe.files import pooled_bf16
from bench.programs import failure, note, run
from bench.shapes import Shape, Tensor

EMBEDDING = "token_embd.weight"
POOL_ROWS = 509  # A prime, so that neighbouring tiles differ.
POOL_WORDS = 1048573
GROUP_SIZE = 128
# Every matrix at Q4_0; or but the output head, which GPTQ and AWQ leave in F16 too.
ALL_Q4_0, F16_HEAD_Q4_0 = "q4_0-pure", "q4_0-f16-head"
FORMATS = ("gptq", "gptq-act-order", "awq")
DRY_RUN_LINE = re.compile(r"\] (\S+) +- \[.*type = +(\w+), size = [^(\n]*(?:\((\w+)\))?")


def _stretch(pool: NDArray[Any], name: str, count: int) -> NDArray[Any]:
    """`count` of the pool's items, from a place that depends on the name."""
    rolled = np.roll(pool, zlib.crc32(name.encode()) % len(pool), axis=0)
    return np.resize(rolled, (count, *pool.shape[1:]))


@dataclass(frozen=True)
class GgufMaker:
    models: Path
    quantize: Path  # llama-quantize.

    def chosen_types(self, shape: Shape, recipe: str) -> dict[str, str]:
        """What llama-quantize gives each tensor. Its dry run is given a hole for weights."""
        if recipe in (ALL_Q4_0, F16_HEAD_Q4_0):
            types = {tensor.gguf_name: "q4_0" for tensor in shape.tensors()}
            return types if recipe == ALL_Q4_0 else types | {EMBEDDING: "f16"}
        hollow = self.models / f"{shape.name}-hollow.gguf"
        begin_llama(shape, hollow, lambda _: "bf16").close()
        os.truncate(hollow, hollow.stat().st_size + 2 * shape.packed_bytes("bf16"))
        command: list[str | Path] = [self.quantize, "--dry-run", hollow, recipe.upper()]
        try:
            log = run(command).stderr
        finally:
            hollow.unlink()
        types = {name: (new or old).lower() for name, old, new in DRY_RUN_LINE.findall(log)}
        if types.keys() != {tensor.gguf_name for tensor in shape.tensors()}:
            raise failure(command, "did not name a type for every tensor", log)
        return types

    def _pool(self, shape: Shape, tensor_type: str) -> NDArray[np.uint8]:
        """Rows of random weights that llama-quantize has rounded, as bytes."""
        import gguf

        small = replace(shape, name=f"{shape.name}-pool", vocab_size=POOL_ROWS)
        small = replace(small, layers=1, mlp_size=256, heads=4, kv_heads=4)
        tensors = gguf.GGUFReader(gguf_file(self.models, small, tensor_type, self.quantize)).tensors
        rows = next(tensor.data for tensor in tensors if tensor.name == EMBEDDING)
        return np.array(rows).view(np.uint8)

    def file(self, shape: Shape, recipe: str) -> Path:
        """Made if missing. A recipe is a type of llama-quantize's, such as q4_k_m."""
        path = self.models / f"{shape.name}-{recipe}-pooled.gguf"
        if path.exists():
            return path
        self.models.mkdir(parents=True, exist_ok=True)
        types = self.chosen_types(shape, recipe)
        pools = {name: self._pool(shape, name) for name in set(types.values())}

        def matrix(tensor: Tensor) -> NDArray[Any]:
            pool_rows = math.prod(tensor.dimensions) // shape.hidden_size
            return _stretch(pools[types[tensor.gguf_name]], tensor.gguf_name, pool_rows)

        note(f"writing {path}")
        partial = path.with_name(path.name + ".partial")
        writer = begin_llama(shape, partial, lambda tensor: types[tensor.gguf_name])
        finish_llama(writer, shape, matrix)
        return partial.rename(path)


@functools.cache
def _words() -> NDArray[np.uint32]:
    return np.random.default_rng(1).integers(1 << 32, size=POOL_WORDS, dtype=np.uint32)


def _column_groups(tensor: Tensor, act_order: bool) -> NDArray[np.int32]:
    """Matrices with one input have one order, since it comes from their input's statistics."""
    groups = np.arange(tensor.dimensions[1], dtype=np.int32) // GROUP_SIZE
    input_name = re.sub("attn_[qkv]|ffn_(gate|up)", lambda found: found[0][:3], tensor.gguf_name)
    if act_order:
        np.random.default_rng(zlib.crc32(input_name.encode())).shuffle(groups)
    return groups


def _quantised(tensor: Tensor, name: str) -> list[Stored]:
    rows, columns = tensor.dimensions
    groups = columns // GROUP_SIZE
    stem = tensor.checkpoint_name.removesuffix("weight")
    generator = np.random.default_rng(zlib.crc32(stem.encode()))

    def codes() -> NDArray[Any]:
        return _stretch(_words(), stem, rows * columns // 8)

    def zeros() -> NDArray[Any]:
        """GPTQ's usual symmetric 8, which it stores as 7; and for AWQ 7 or 8."""
        ones = _stretch(_words(), stem + "zeros", groups * rows // 8) & 0x11111111
        return np.asarray(0x77777777 + ones * (name == "awq"), np.uint32)

    def scales() -> NDArray[Any]:
        usual = 1 / math.sqrt(columns * (16**2 - 1) / 12)
        return np.asarray(usual * generator.uniform(0.8, 1.2, (groups, rows)), np.float16)

    packed = (columns, rows // 8) if name == "awq" else (columns // 8, rows)
    parts = [
        Stored(stem + "qweight", "I32", packed, codes),
        Stored(stem + "qzeros", "I32", (groups, rows // 8), zeros),
        Stored(stem + "scales", "F16", (groups, rows), scales),
    ]
    order = functools.partial(_column_groups, tensor, name == "gptq-act-order")
    return parts if name == "awq" else [*parts, Stored(stem + "g_idx", "I32", (columns,), order)]


def _settings(name: str) -> dict[str, Any]:
    common = {"bits": 4, "group_size": GROUP_SIZE}
    if name == "awq":
        return common | {"quant_method": "awq", "version": "gemm", "zero_point": True}
    return common | {"quant_method": "gptq", "sym": True, "desc_act": name == "gptq-act-order"}


def format_folder(models: Path, shape: Shape, name: str) -> Path:
    """A checkpoint in one of FORMATS, made if missing."""
    folder = models / f"{shape.name}-{name}"
    if folder.exists():
        return folder
    tensors = []
    for tensor in shape.tensors():
        if len(tensor.dimensions) == 2 and tensor.gguf_name != EMBEDDING:
            tensors += _quantised(tensor, name)
        else:
            tensors.append(stored_halves(tensor, "f16", pooled_bf16))
    extra = {"torch_dtype": "float16", "quantization_config": _settings(name)}
    write_folder(folder, shape, llama_config(shape) | extra, tensors)
    return folder
