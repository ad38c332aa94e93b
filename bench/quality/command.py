"""The options of `python -m bench quality`, and its table."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from bench.arguments import absolute, add_peer_option, positive
from bench.programs import BenchError, note
from bench.quality.rig import Rig, Score

FLOAT_TYPES = ["f32", "f16", "bf16"]
TYPES = ["q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0", "q3_k_m", "q2_k"]
# Uncalibrated, these two types do not give the tables what llama-quantize gives them.
EQUAL_SIZE = {"q8_0": "output=q8_0", "q4_0": "output=q6_k"}
DEFAULT_TEXT = Path(__file__).resolve().parents[2] / "tests/data/perplexity/text.txt"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=absolute, help="an unquantised GGUF file, which both sides start from")
    add_peer_option(parser)
    add("--text", type=absolute, default=DEFAULT_TEXT, help="to score; default: the tests' text")
    add("--calibration", type=absolute, help="another text; both sides then also calibrate")
    add(
        "--type",
        nargs="+",
        choices=FLOAT_TYPES + TYPES,
        default=TYPES,
        help="default: the integers",
    )
    add("--windows", type=positive, help="score only this many windows of 512 tokens")
    add("--json", action="store_true", help="print an object for each file, as it is scored")


def _scores(rig: Rig, kind: str) -> Iterator[tuple[str, Score]]:
    yield "shoal", rig.ours(kind)
    if kind in FLOAT_TYPES:
        return
    if kind in EQUAL_SIZE:
        yield f"shoal, {EQUAL_SIZE[kind]}", rig.ours(kind, "--override", EQUAL_SIZE[kind])
    if rig.peer:
        yield "llama-quantize", rig.theirs(kind)
    if rig.calibration:
        yield "shoal, calibrated", rig.ours(kind, "--calibration", rig.calibration)
    if rig.calibration and rig.peer:
        yield "llama-quantize, imatrix", rig.theirs(kind, "--imatrix", rig.imatrix)


def _table_line(kind: str, maker: str, score: Score) -> str:
    return (
        f"| {kind} | {maker} | {score.file_bytes / 2**20:.1f} "
        f"| {score.kl_divergence:.5f} ± {score.kl_divergence_error:.5f} "
        f"| {score.top_token_agreement:.1%} | {score.perplexity:.2f} |"
    )


def act(options: argparse.Namespace) -> None:
    if options.calibration == options.text:
        raise BenchError("--calibration must be another text than the one that is scored")
    work = options.work / "quality"
    work.mkdir(parents=True, exist_ok=True)
    rig = Rig(
        shoal=options.build / "shoal",
        peer=options.peer[0][1] if options.peer else None,
        work=work,
        model=options.model,
        text=options.text,
        calibration=options.calibration,
        windows=options.windows,
        threads=options.threads,
    )
    lines = [
        "| Type | Made by | MiB | KL divergence | Same top token | Perplexity |",
        "|---|---|---|---|---|---|",
    ]
    for index, kind in enumerate(options.type, 1):
        note(f"measuring: {kind} ({index} of {len(options.type)})")
        for maker, score in _scores(rig, kind):
            lines.append(_table_line(kind, maker, score))
            if options.json:
                print(json.dumps({"type": kind, "maker": maker, **asdict(score)}), flush=True)
    if not options.json:
        print("\n".join(lines))
