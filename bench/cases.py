"""The timed cases, which `shoal bench` also defines, and the targets set for them."""

from dataclasses import dataclass

from bench.shapes import QUANTISED_TYPES, SMALL

BANDWIDTH_TARGET = 0.9  # Decoding at this share of memory bandwidth meets any target.
START_TARGET_S = 1.0


@dataclass(frozen=True)
class Case:
    """Each of `streams` sequences holds `depth` tokens, then gains `tokens` more."""

    name: str
    title: str
    streams: int
    depth: int
    tokens: int

    @property
    def decodes(self) -> bool:
        return self.name != "prefill"


CASES = {
    case.name: case
    for case in (
        Case("prefill", "prefill of 512", streams=1, depth=0, tokens=512),
        Case("decode", "decode", streams=1, depth=0, tokens=64),
        Case("depth", "decode at 4,096", streams=1, depth=4096, tokens=64),
        Case("streams", "32 streams", streams=32, depth=16, tokens=32),
    )
}


def target_ratio(shape: str, weight_type: str, case: str) -> float:
    """How many times llama.cpp's speed shoal should reach."""
    if weight_type not in QUANTISED_TYPES:
        return 1.0
    if case == "decode":
        return 1.5 if shape == SMALL.name else 1.15
    return {"prefill": 2.0, "depth": 2.0, "streams": 3.0}[case]


def memory_bound_bytes(packed_bytes: int, kv_bytes: int) -> float:
    return (packed_bytes + kv_bytes) * 1.1 + (64 << 20)
