"""Runs llama.cpp's programs; a test skips if one is not on the PATH."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest


def run_peer(name, *arguments, text=None):
    if not shutil.which(name):
        pytest.skip(f"{name} is not on the PATH")
    command = [name, *map(str, arguments)]
    result = subprocess.run(command, input=text, capture_output=True, timeout=600)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return result


class PeerPredictions:
    """llama-perplexity's log probabilities, which it cuts off at 16 below the top. They come from
    its file, since it may exit before its last lines are printed."""

    def __init__(self, model, text_file, context=256, windows=2):
        with tempfile.TemporaryDirectory() as folder:
            saved = Path(folder) / "logits"
            options = ["-m", model, "-f", text_file, "--no-escape", "-t", 1, "--no-warmup"]
            options += ["--chunks", windows, "-c", context, "-b", context]
            run_peer("llama-perplexity", *options, "--kl-divergence-base", saved)
            content = saved.read_bytes()
        size = self.vocab_size = np.frombuffer(content, "<i4", 3, len("_logits_"))[1]
        tokens = np.frombuffer(content, "<i4", windows * context, 20).reshape(windows, context)
        row = [("scale", "<f4"), ("least", "<f4"), ("steps", "<u2", size + size % 2)]
        self.rows = np.frombuffer(content, row, offset=20 + tokens.nbytes)
        self.targets = tokens[:, context // 2 + 1 :].ravel()

    def logs(self):
        rows = self.rows
        return rows["least"][:, None] + rows["scale"][:, None] * rows["steps"][:, : self.vocab_size]

    def perplexity(self):
        steps = self.rows["steps"][np.arange(len(self.rows)), self.targets]
        return np.exp(-(self.rows["least"] + self.rows["scale"] * steps).mean(dtype=float))
