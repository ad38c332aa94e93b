"""Makes a quantised file with either side's program, and scores it with shoal's."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bench.programs import Command, run

CONTEXT = "512"


@dataclass(frozen=True)
class Score:
    file_bytes: int
    kl_divergence: float
    kl_divergence_error: float
    top_token_agreement: float
    perplexity: float


@dataclass
class Rig:
    shoal: Path
    peer: Path | None
    work: Path
    model: Path
    text: Path
    calibration: Path | None
    windows: int | None
    threads: int

    @property
    def _file(self) -> Path:
        return self.work / "scored.gguf"

    @property
    def _flags(self) -> Command:
        """The cache has room for the base's pack and a few others."""
        limit = str(4 * self.model.stat().st_size)
        cache = self.work / "packs"
        return ["--threads", str(self.threads), "--cache-dir", cache, "--cache-limit", limit]

    @cached_property
    def imatrix(self) -> Path:
        assert self.peer and self.calibration
        path = self.work / "imatrix.gguf"
        inputs: Command = ["-m", self.model, "-f", self.calibration, "-c", CONTEXT]
        flags = ["-t", str(self.threads), "--process-output", "--no-ppl"]
        run([self.peer / "llama-imatrix", *inputs, *flags, "-o", path])
        return path

    def ours(self, kind: str, *flags: str | Path) -> Score:
        output: Command = ["--type", kind, "-o", self._file, "--force"]
        run([self.shoal, "quantize", self.model, *output, *flags, *self._flags])
        return self._score()

    def theirs(self, kind: str, *flags: str | Path) -> Score:
        assert self.peer
        run([self.peer / "llama-quantize", *flags, self.model, self._file, kind, str(self.threads)])
        return self._score()

    def _score(self) -> Score:
        command: Command = [self.shoal, "perplexity", self._file, self.text, "--base", self.model]
        windows = ["--windows", str(self.windows)] if self.windows else []
        result = run([*command, *windows, "--device", "cpu", "--json", *self._flags])
        figures = json.loads(result.stdout)
        file_bytes = self._file.stat().st_size
        self._file.unlink()
        return Score(
            file_bytes,
            figures["kl_divergence"],
            figures["kl_divergence_error"],
            figures["top_token_agreement"],
            figures["perplexity"],
        )
