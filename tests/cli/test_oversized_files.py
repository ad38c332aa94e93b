"""Files that are cut short, contradict themselves or are too large are refused in little memory and
CPU time. The kernel enforces both limits, so a reader that exceeds one fails another way."""

import json
import resource
import shutil
import struct
import subprocess

import pytest

from tests.cli.model_copy import MODELS_DIR

MEMORY_BYTES = 192 << 20
CPU_SECONDS = 10
LONGEST_HEADER = 100_000_000
TOO_MUCH = "holds too much JSON"


def safetensors(header):
    return struct.pack("<Q", len(header)) + header


def one_tensor(shape, end):
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, end]}
    return safetensors(json.dumps({"a": entry}).encode())


def many(item, count):
    return b'{"a":[' + item * count + b"0]}"


def gguf(tensors, keys, value=b""):
    return b"GGUF" + struct.pack("<IQQQ", 3, tensors, keys, 1) + b"a" + value


# The file's name, its content, its size if zeros follow, and the cause.
FILES = {
    "a header of zeros": (
        "model.safetensors",
        lambda: struct.pack("<Q", LONGEST_HEADER),
        8 + LONGEST_HEADER,
        "damaged safetensors header",
    ),
    "a header too long": (
        "model.safetensors",
        lambda: struct.pack("<Q", 1 << 32),
        1 << 33,
        "the limit is 100000000",
    ),
    "a header cut short": (
        "model.safetensors",
        lambda: struct.pack("<Q", LONGEST_HEADER),
        1 << 20,
        "ends inside its header",
    ),
    "weights cut short": (
        "model.safetensors",
        lambda: one_tensor([1 << 40], 1 << 42),
        1 << 33,
        "is truncated",
    ),
    "a shape beyond its bytes": (
        "model.safetensors",
        lambda: one_tensor([1 << 40], 4),
        0,
        "its offsets span 4",
    ),
    "millions of objects": (
        "model.safetensors",
        lambda: safetensors(many(b"{},", 2 << 20)),
        0,
        TOO_MUCH,
    ),
    "millions of numbers": (
        "model.safetensors",
        lambda: safetensors(many(b"0,", 8 << 20)),
        0,
        TOO_MUCH,
    ),
    "endless nesting": (
        "model.safetensors",
        lambda: safetensors(b"[" * (1 << 20)),
        0,
        "damaged safetensors header",
    ),
    "a swollen config": ("config.json", lambda: many(b"{},", 2 << 20), 0, TOO_MUCH),
    "a swollen tokenizer": (
        "tokenizer.json",
        lambda: b'{"model":{},' + many(b"[],", 4 << 20)[1:],
        0,
        TOO_MUCH,
    ),
    "countless GGUF tensors": ("model.gguf", lambda: gguf(1 << 27, 0), 1 << 33, "the limit is"),
    "a GGUF text too long": (
        "model.gguf",
        lambda: gguf(0, 1, struct.pack("<IQ", 8, 1 << 32)),
        1 << 33,
        "larger than the limit",
    ),
    "countless GGUF texts": (
        "model.gguf",
        lambda: gguf(0, 1, struct.pack("<IIQ", 9, 8, 1 << 29)),
        1 << 33,
        "larger than the limit",
    ),
    "a config too long": ("config.json", lambda: b"{}", 1 << 33, "config.json"),
}


@pytest.fixture(scope="module")
def set_limits(shoal):
    """The sanitizers reserve terabytes, so their build is held to the messages alone."""
    sanitized = b"__asan_init" in shoal.read_bytes()

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))

    return None if sanitized else limit


@pytest.mark.parametrize(("name", "content", "size", "cause"), FILES.values(), ids=FILES)
def test_refusal_takes_little_memory(shoal, set_limits, tmp_path, name, content, size, cause):
    folder = shutil.copytree(MODELS_DIR / "llama", tmp_path / "model")
    with (folder / name).open("wb") as file:
        file.truncate(max(file.write(content()), size))
    model = folder / name if name.endswith(".gguf") else folder
    command = [shoal, "perplexity", model, __file__, "--threads", "1"]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=set_limits)
    shutil.rmtree(folder)
    assert result.returncode == 1 and cause in result.stderr, result.stderr
    assert "out of memory" not in result.stderr
