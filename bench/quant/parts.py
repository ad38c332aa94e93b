"""What `python -m bench quant` measures. Each function times one subject of its part."""

import functools
import os
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.cases import CASES, Case
from bench.cluster.rig import Row
from bench.moe.node import read_bandwidth, with_bandwidth
from bench.pairs import PacedShoal, interleave, paced_shoal
from bench.parallel.rig import ratio_row
from bench.peer import Peer
from bench.programs import Command
from bench.quant.files import ALL_Q4_0, F16_HEAD_Q4_0, FORMATS, GgufMaker, format_folder
from bench.search import SettingsCache
from bench.shapes import Shape

PREFILL, DECODE, DEPTH = CASES["prefill"], CASES["decode"], CASES["depth"]
PEER_TARGETS = {PREFILL: 2.0, DECODE: 1.1}
FORMAT_TARGET = 0.85
ROUNDS = {PREFILL: 1, DECODE: 2, DEPTH: 1}
KV_TYPES = ("f16", "bf16", "q8_0", "q4_0")


class PooledPeer(Peer):
    def model(self, shape: Shape, weight_type: str) -> Path:
        quantize = next(iter(self.builds.values())) / "llama-quantize"
        return GgufMaker(self.models, quantize).file(shape, weight_type)


@dataclass(frozen=True)
class Rig:
    build: Path
    packs: Path
    shape: Shape
    peer: PooledPeer
    settings: SettingsCache
    fixed_rounds: int | None

    def rounds(self, case: Case) -> int:
        return self.fixed_rounds or ROUNDS[case]

    def model(self, name: str) -> Path:
        if name in FORMATS:
            return format_folder(self.peer.models, self.shape, name)
        return self.peer.model(self.shape, name)

    def command(self, name: str) -> Command:
        flags: Command = ["--threads", str(self.peer.threads), "--cache-dir", self.packs]
        return [self.build / "shoal", "bench", self.model(name), *flags]

    @contextmanager
    def forward_pass(self, name: str, *flags: str) -> Iterator[PacedShoal]:
        with paced_shoal([*self.command(name), *flags]) as shoal:
            shoal.prepare(DECODE)
            os.sync()  # Otherwise new files are written back during the timings.
            yield shoal


def measure_peer(rig: Rig, recipe: str) -> Iterator[Row]:
    rig.peer.model(rig.shape.thin(), recipe)
    with rig.forward_pass(recipe) as shoal:
        for case, target in PEER_TARGETS.items():
            settings = rig.settings.best(rig.shape, recipe, case, search_again=False)
            work = shoal.prepare(case)
            rates, peer_rates = interleave(
                functools.partial(shoal.measure, case),
                functools.partial(rig.peer.measure, rig.shape, recipe, case, settings, 2),
                rig.rounds(case),
                budget_s=0,
            )
            what = f"{recipe}, {case.title}: of llama.cpp ({settings})"
            row = ratio_row(what, rates, peer_rates, target)
            if case.decodes:
                bytes_per_s = statistics.median(rates) * work.bytes_per_token
                row = with_bandwidth(row, bytes_per_s / read_bandwidth(rig.build, rig.peer.threads))
            yield row


def _against(
    rig: Rig, what: str, case: Case, shoal: PacedShoal, base: PacedShoal, target: float | None
) -> Row:
    shoal.prepare(case), base.prepare(case)
    samples = interleave(
        lambda: shoal.measure(case),
        lambda: [base.measure(case), base.measure(case)],
        rig.rounds(case),
        budget_s=0,
    )
    return ratio_row(what, *samples, target)


def measure_format(rig: Rig, name: str) -> Iterator[Row]:
    with rig.forward_pass(name) as shoal:
        with rig.forward_pass(F16_HEAD_Q4_0) as base:
            for case in (PREFILL, DECODE):
                what = f"{name}, {case.title}: of q4_0 with the same F16 head"
                yield _against(rig, what, case, shoal, base, FORMAT_TARGET)
        with rig.forward_pass(ALL_Q4_0) as base:
            what = f"{name}, {DECODE.title}: of q4_0 with a q4_0 head"
            yield _against(rig, what, DECODE, shoal, base, None)


def measure_type(rig: Rig, recipe: str) -> Iterator[Row]:
    size = f"{rig.model(recipe).stat().st_size / (1 << 20):,.0f} MiB"
    with rig.forward_pass(recipe) as shoal:
        for case in (DECODE, PREFILL):
            shoal.prepare(case)
            rates = [shoal.measure(case) for _ in range(rig.fixed_rounds or 2)]
            spread = f"{min(rates):,.1f} to {max(rates):,.1f}; {len(rates)}"
            yield Row(
                f"{recipe} ({size}), {case.title}",
                f"{statistics.median(rates):,.1f} tokens/s ({spread})",
                samples=[{"tokens_per_s": rate} for rate in rates],
            )


def measure_kv(rig: Rig, recipe: str) -> Iterator[Row]:
    """All types share one prefilled baseline, since the prefill is most of the time."""
    with ExitStack() as stack:
        base, *others = (
            stack.enter_context(rig.forward_pass(recipe, "--kv-type", name)) for name in KV_TYPES
        )
        for name, shoal in zip(KV_TYPES[1:], others, strict=True):
            what = f"--kv-type {name}, {DEPTH.title}: of {KV_TYPES[0]}"
            yield _against(rig, what, DEPTH, shoal, base, None)
