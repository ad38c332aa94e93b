"""A tiny model that a test may damage, and score with `shoal perplexity`."""

import json
import shutil
import struct
import subprocess
from pathlib import Path

MODELS_DIR = Path(__file__).resolve().parents[1] / "data" / "models"


class Model:
    """A private copy of a tiny model, with its own pack cache."""

    def __init__(self, shoal, name, scratch):
        self.folder = shutil.copytree(MODELS_DIR / name, scratch / Path(name).name)
        self.weights = self.folder / "model.safetensors"
        self.cache = scratch / "cache"
        (scratch / "text.txt").write_text("A few words to score.")
        self.command = [shoal, "perplexity", self.folder, scratch / "text.txt", "--json"]
        self.command += ["--threads", "1", "--cache-dir", self.cache]

    def run(self, *options):
        command = [*self.command, *options]
        return subprocess.run(command, capture_output=True, errors="replace", timeout=120)

    def score(self, *options):
        result = self.run(*options)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["perplexity"]

    def assert_refused(self, cause, *options):
        result = self.run(*options)
        assert (result.returncode, result.stdout) == (1, ""), result.stderr
        assert cause in result.stderr
        assert self.packs() == []

    def packs(self):
        return list(self.cache.glob("packs/*.pack*"))

    def read(self):
        content = self.weights.read_bytes()
        data_start = 8 + struct.unpack_from("<Q", content)[0]
        return json.loads(content[8:data_start]), content[data_start:]

    def write(self, header, data):
        text = json.dumps(header).encode()
        self.weights.write_bytes(struct.pack("<Q", len(text)) + text + data)

    def read_tensors(self):
        header, data = self.read()
        header.pop("__metadata__", None)
        return {
            name: (entry["dtype"], entry["shape"], data[slice(*entry["data_offsets"])])
            for name, entry in header.items()
        }

    def write_tensors(self, tensors):
        header, data = {}, b""
        for name, (dtype, shape, values) in tensors.items():
            offsets = [len(data), len(data) + len(values)]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
            data += values
        self.write(header, data)

    def set_last_value(self, name, value):
        tensors = self.read_tensors()
        dtype, shape, values = tensors[name]
        self.write_tensors(tensors | {name: (dtype, shape, values[: -len(value)] + value)})

    def edit_json(self, name, edit):
        content = json.loads((self.folder / name).read_text())
        edit(content)
        (self.folder / name).write_text(json.dumps(content))
