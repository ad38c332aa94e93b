"""Writes a shape as a GGUF file with the checkpoint's random weights, for llama.cpp.

Only writing one needs the gguf package."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from bench.checkpoints import random_bf16
from bench.programs import BenchError, note, run
from bench.shapes import HEAD_DIM, Shape, Tensor

if TYPE_CHECKING:
    import gguf


def describe(writer: "gguf.GGUFWriter", shape: Shape, head_dim: int) -> None:
    writer.add_name(shape.name)
    writer.add_block_count(shape.layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.mlp_size)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocab_size)
    writer.add_tokenizer_model("none")


def begin_llama(shape: Shape, path: Path, type_of: Callable[[Tensor], str]) -> "gguf.GGUFWriter":
    """Writes the header. Matrices have the named types, and vectors F32."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    describe(writer, shape, HEAD_DIM)
    for tensor in shape.tensors():
        name = type_of(tensor) if len(tensor.dimensions) == 2 else "f32"
        kind = gguf.GGMLQuantizationType[name.upper()]
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(tensor.dimensions) // block_values * block_bytes
        writer.add_tensor_info(
            tensor.gguf_name, tensor.dimensions, np.dtype(np.float32), size, kind
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()  # type: ignore[no-untyped-call, unused-ignore]
    return writer


def finish_llama(
    writer: "gguf.GGUFWriter", shape: Shape, matrix: Callable[[Tensor], NDArray[Any]]
) -> None:
    for tensor in shape.tensors():
        is_matrix = len(tensor.dimensions) == 2
        writer.write_tensor_data(
            matrix(tensor) if is_matrix else np.ones(tensor.dimensions, np.float32)
        )
    writer.close()


def _verify(path: Path, shape: Shape, weight_type: str) -> None:
    """llama.cpp likes to give the output head more bits, which would make the work unequal."""
    import gguf

    expected = {
        tensor.gguf_name: weight_type.upper() if len(tensor.dimensions) == 2 else "F32"
        for tensor in shape.tensors()
    }
    found = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    for name in sorted(expected.keys() | found.keys()):
        if found.get(name) != expected.get(name):
            raise BenchError(f"{path}: {name} is {found.get(name)}, not {expected.get(name)}")


def gguf_file(models: Path, shape: Shape, weight_type: str, quantize: Path) -> Path:
    """The file with every matrix in the type, made if missing. quantize is llama-quantize."""
    path = models / f"{shape.name}-{weight_type}.gguf"
    if path.exists():
        return path
    source = None if weight_type == "bf16" else gguf_file(models, shape, "bf16", quantize)
    note(f"writing {path}")
    models.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    if source is None:
        finish_llama(begin_llama(shape, partial, lambda _: "bf16"), shape, random_bf16)
    else:
        run([quantize, "--pure", source, partial, weight_type.upper()])
    _verify(partial, shape, weight_type)
    return partial.rename(path)
