"""Judges results against the targets, and lays them out as Markdown."""

import itertools
from dataclasses import dataclass
from statistics import median

from bench.cases import BANDWIDTH_TARGET, CASES, START_TARGET_S, memory_bound_bytes, target_ratio
from bench.results import Results, Serving, Speed
from bench.shapes import BITS_PER_WEIGHT, QUANTISED_TYPES, SHAPES

MIB = 1 << 20
MISSED = "**missed**"


@dataclass(frozen=True)
class Ceilings:
    """Samples from the whole run."""

    read: list[float]
    fp32: list[float]
    int8: list[float]

    @staticmethod
    def of(results: Results) -> "Ceilings":
        runs = results.limits.values()
        return Ceilings(
            [sample for run in runs for sample in run.read_bytes_per_s],
            [sample for run in runs for sample in run.fp32_operations_per_s],
            [sample for run in runs for sample in run.int8_operations_per_s],
        )

    def bandwidth_share(self, speed: Speed) -> float:
        return median(speed.shoal_rates) * speed.work.bytes_per_token / median(self.read)

    def arithmetic_share(self, speed: Speed, weight_type: str) -> float:
        """The time that the operations would take at peak, over the time that they took."""
        matmul_peak = max(self.int8 if weight_type in QUANTISED_TYPES else self.fp32)
        ideal_s = speed.work.matmul_operations_per_token / matmul_peak
        ideal_s += speed.work.attention_operations_per_token / max(self.fp32)
        return median(speed.shoal_rates) * ideal_s


def speed_verdict(shape: str, weight_type: str, case: str, speed: Speed, ceilings: Ceilings) -> str:
    if speed.median_ratio() >= target_ratio(shape, weight_type, case):
        return "met"
    if CASES[case].decodes and ceilings.bandwidth_share(speed) >= BANDWIDTH_TARGET:
        return "met by bandwidth"
    return MISSED


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def _rate(tokens_per_s: float) -> str:
    return f"{tokens_per_s:,.0f}" if tokens_per_s >= 100 else f"{tokens_per_s:.1f}"


def _limits_table(results: Results, ceilings: Ceilings) -> str:
    instruction = next(iter(results.limits.values())).int8_instruction
    rows = [
        [title, *(f"{pick(samples) / 1e9:,.1f}" for pick in (median, min, max))]
        for title, samples in (
            ("Reading 1 GiB, GB/s", ceilings.read),
            ("FP32 multiply-add, GFLOP/s", ceilings.fp32),
            (f"int8 `{instruction}`, GOP/s", ceilings.int8),
        )
    ]
    return _table(["Limit", "Median", "Lowest", "Highest"], rows)


def _speed_row(shape: str, weight_type: str, case: str, speed: Speed, top: Ceilings) -> list[str]:
    ratios = speed.ratios()
    return [
        weight_type,
        CASES[case].title,
        _rate(median(speed.shoal_rates)),
        _rate(median(speed.peer_rates)),
        f"{speed.median_ratio():.2f} ({min(ratios):.2f} to {max(ratios):.2f}; {len(ratios)})",
        f"{target_ratio(shape, weight_type, case):g}",
        speed_verdict(shape, weight_type, case, speed, top),
        f"{top.bandwidth_share(speed):.0%}",
        f"{top.arithmetic_share(speed, weight_type):.0%}",
        speed.peer_settings,
    ]


def _speed_sections(results: Results, ceilings: Ceilings) -> list[str]:
    header = ["Type", "Case", "shoal, tok/s", "llama.cpp, tok/s", "Ratio (range; pairs)", "Target"]
    header += ["Result", "Of bandwidth", "Of peak", "llama.cpp's best"]
    sections = []
    for shape in SHAPES:
        rows = [
            _speed_row(shape, weight_type, case, speed, ceilings)
            for weight_type, case in itertools.product(BITS_PER_WEIGHT, CASES)
            if (speed := results.speeds.get(f"{shape} {weight_type} {case}"))
        ]
        if rows:
            sections += [f"### {shape}", _table(header, rows)]
    return sections


def serving_row(serving: Serving) -> list[str]:
    bound = memory_bound_bytes(serving.packed_bytes, serving.kv_bytes)
    sizes = (serving.packed_bytes, serving.kv_bytes, serving.cold_peak_bytes)
    return [
        *(f"{size / MIB:,.0f}" for size in (*sizes, serving.loaded_peak_bytes, bound)),
        "met" if max(serving.cold_peak_bytes, serving.loaded_peak_bytes) <= bound else MISSED,
        f"{serving.cold_start_s:.2f}",
        f"{median(serving.warm_starts_s):.2f}",
        "met" if median(serving.warm_starts_s) < START_TARGET_S else MISSED,
    ]


def _serving_sections(results: Results) -> list[str]:
    header = ["Shape", "Type", "Weights, MiB", "KV", "Peak, first start", "Peak, loaded", "Bound"]
    header += ["Result", "First start, s", "Warm start, s", f"Under {START_TARGET_S:g} s"]
    rows = [
        [shape, weight_type, *serving_row(serving)]
        for shape, weight_type in itertools.product(SHAPES, BITS_PER_WEIGHT)
        if (serving := results.serving.get(f"{shape} {weight_type}"))
    ]
    return ["### Memory, and start to first token", _table(header, rows)] if rows else []


def markdown(results: Results) -> str:
    setup = results.setup
    builds = "; ".join(f"{name} is {version}" for name, version in setup["builds"].items())
    sections = [f"{setup['cpu']}, {setup['threads']} threads. llama.cpp: {builds}."]
    if results.limits:
        ceilings = Ceilings.of(results)
        sections += [_limits_table(results, ceilings), *_speed_sections(results, ceilings)]
    sections += _serving_sections(results)
    digests = {speed.binary_digest for speed in results.speeds.values()}
    digests |= {serving.binary_digest for serving in results.serving.values()}
    if len(digests) > 1:
        sections.append(f"These figures come from {len(digests)} different builds of shoal.")
    return "\n\n".join(sections)
