"""Runs `shoal quantize`, and makes variants of the tiny models for it."""

import json
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np

DATA_DIR = Path(__file__).resolve().parents[2] / "data"
MODELS = DATA_DIR / "models"
TEXT = DATA_DIR / "perplexity" / "text.txt"
FAMILIES = [
    *("llama", "llama3", "llama-linear", "llama-yarn", "mistral", "qwen2", "qwen3"),
    *("gpt2", "gpt2-bare", "mixtral", "qwen3-moe", "granite-moe", "deepseek-v3", "deepseek-v3-fp8"),
]
# K-quants need rows of 256 weights. Each has a new size for each old one, and its config's changes.
WIDER = {
    "llama": ({48: 256, 24: 128, 72: 288}, {"hidden_size": 256, "intermediate_size": 288}),
    "gpt2": ({40: 256, 120: 768, 160: 256}, {"n_embd": 256, "n_inner": 256}),
    "granite-moe": ({64: 256, 32: 128}, {"hidden_size": 256, "intermediate_size": 128}),
    "deepseek-v3": (
        {48: 256, 72: 96, 20: 32, 40: 64},
        {"hidden_size": 256, "intermediate_size": 96, "moe_intermediate_size": 32},
    ),
}


class Tools:
    def __init__(self, shoal, folder):
        self.shoal, self.folder = shoal, folder
        self.out = folder / "out" / "model.gguf"
        self.out.parent.mkdir()

    def command(self, model, kind, *options, out=None):
        arguments = [model, "--type", kind, "-o", out or self.out, "--threads", "1", *options]
        return [self.shoal, "quantize", *arguments]

    def run(self, model, kind, *options, out=None, **settings):
        command = self.command(model, kind, *options, out=out)
        return subprocess.run(command, capture_output=True, text=True, timeout=600, **settings)

    def quantize(self, model, kind, *options, out=None):
        """The report, with the log under "log"."""
        result = self.run(model, kind, "--json", "--force", *options, out=out)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout) | {"log": result.stderr}

    def assert_refused(self, result, cause, exit_status=1):
        assert (result.returncode, result.stdout) == (exit_status, ""), result.stderr
        assert cause in result.stderr
        assert list(self.out.parent.iterdir()) == []

    def score(self, model, *options, context=200, windows=1):
        command = [self.shoal, "perplexity", model, TEXT, "--json", "--threads", "1", *options]
        command += ["--context", str(context), "--windows", str(windows)]
        return json.loads(subprocess.check_output(command, timeout=600))

    def tokenize(self, model, text, *options):
        command = [self.shoal, "tokenize", model, "-", *options]
        return [int(word) for word in subprocess.check_output(command, input=text.encode()).split()]

    def variant(self, name, sizes=None, config=None, without=()):
        """A copy of a tiny model. Tensors with one of the sizes get new sizes and random values."""
        folder = shutil.copytree(MODELS / name, self.folder / name)
        old_config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(old_config | (config or {})))
        random = np.random.default_rng(0)
        for path in sorted(folder.glob("*.safetensors")):
            tensors = {}
            for key, (dtype, shape, data) in read_tensors(path).items():
                new_shape = [(sizes or {}).get(size, size) for size in shape]
                if new_shape != shape:
                    tensors[key] = ("F32", new_shape, random_weights(random, key, new_shape))
                elif not any(part in key for part in without):
                    tensors[key] = (dtype, shape, data)
            write_tensors(path, tensors)
        return folder

    def wide(self, name):
        return self.variant(name, *WIDER[name])

    def with_tokenizer(self, style):
        """A model with more rows than that tokenizer has tokens."""
        folder = self.variant("llama", {265: 720}, {"vocab_size": 720})
        return shutil.copytree(DATA_DIR / "tokenizers" / style, folder, dirs_exist_ok=True)


def random_weights(random, name, shape):
    values = random.standard_normal(shape)
    if len(shape) == 1:
        values = values / 10 + name.endswith("weight")
    else:
        values /= np.sqrt(shape[-1])
    return values.astype("<f4").tobytes()


def read_tensors(path):
    content = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    return {
        name: (entry["dtype"], entry["shape"], content[start:][slice(*entry["data_offsets"])])
        for name, entry in json.loads(content[8:start]).items()
        if name != "__metadata__"
    }


def write_tensors(path, tensors):
    header, end = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    text = json.dumps(header).encode()
    body = b"".join(data for _, _, data in tensors.values())
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def replace_bytes(path, old, new):
    content = path.read_bytes()
    assert content.count(old) == 1
    path.write_bytes(content.replace(old, new))


def tokenizer_cases(style):
    return json.loads((DATA_DIR / "tokenizers" / style / "cases.json").read_text())["cases"]
