"""What has been measured, and the file that keeps it between runs."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bench.programs import BenchError

VERSION = 1


@dataclass(frozen=True)
class Limits:
    """Samples from bench-limits."""

    int8_instruction: str
    read_streams: int
    read_prefetch_bytes: int
    read_bytes_per_s: list[float]
    fp32_operations_per_s: list[float]
    int8_operations_per_s: list[float]


@dataclass(frozen=True)
class Work:
    """What one token of a case cannot avoid, as `shoal bench` counts it."""

    bytes_per_token: float
    matmul_operations_per_token: float
    attention_operations_per_token: float


@dataclass(frozen=True)
class Speed:
    """Tokens per second, in pairs of neighbouring runs."""

    binary_digest: str
    peer_settings: str
    work: Work
    shoal_rates: list[float]
    peer_rates: list[float]

    def ratios(self) -> list[float]:
        return [ours / peer for ours, peer in zip(self.shoal_rates, self.peer_rates, strict=True)]

    def median_ratio(self) -> float:
        return statistics.median(self.ratios())


@dataclass(frozen=True)
class Serving:
    binary_digest: str
    packed_bytes: int
    kv_bytes: int
    cold_start_s: float
    cold_peak_bytes: int
    warm_starts_s: list[float]
    loaded_peak_bytes: int


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Whole or not at all, so that an interrupted run keeps what it had."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(content, indent=1))
    partial.replace(path)


@dataclass
class Results:
    """Keys are "SHAPE TYPE", and for speeds "SHAPE TYPE CASE"."""

    setup: dict[str, Any]  # The CPU, threads and llama.cpp's versions.
    limits: dict[str, Limits] = field(default_factory=dict)
    speeds: dict[str, Speed] = field(default_factory=dict)
    serving: dict[str, Serving] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        write_json(path, {"version": VERSION, **asdict(self)})

    @staticmethod
    def load(path: Path) -> "Results":
        try:
            saved = json.loads(path.read_text())
            if saved["version"] != VERSION:
                raise ValueError(f"version {saved['version']}, not {VERSION}")
            return Results(
                saved["setup"],
                {key: Limits(**value) for key, value in saved["limits"].items()},
                {
                    key: Speed(**{**value, "work": Work(**value["work"])})
                    for key, value in saved["speeds"].items()
                },
                {key: Serving(**value) for key, value in saved["serving"].items()},
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BenchError(f"cannot read results from {path}: {error}") from error
