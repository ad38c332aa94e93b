"""The mixture on one node: against a dense model of its active size, and against llama.cpp."""

import json
import os
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench.cases import BANDWIDTH_TARGET, CASES
from bench.cluster.rig import Row
from bench.moe.files import checkpoint_folder, gguf_file
from bench.moe.rig import Rig
from bench.moe.shapes import QwenShape
from bench.pairs import PacedShoal, interleave
from bench.parallel.rig import QUANT, compare, ratio_row
from bench.peer import Peer
from bench.programs import run
from bench.results import Limits
from bench.search import SettingsCache
from bench.shapes import Shape

DECODE, PREFILL, STREAMS = CASES["decode"], CASES["prefill"], CASES["streams"]
DENSE_TARGETS = {DECODE: 0.85, PREFILL: None, STREAMS: None}
PEER_TARGETS = {PREFILL: 1.5, DECODE: 1.1}
ROUNDS = {DECODE: 6, PREFILL: 3, STREAMS: 1}


class _Peer(Peer):
    def model(self, shape: Shape, weight_type: str) -> Path:
        assert isinstance(shape, QwenShape) and weight_type == QUANT
        return gguf_file(self.models, shape)


def _touch_every_expert(shoal: PacedShoal) -> None:
    """So that no timing maps a page of the weights for the first time."""
    shoal.measure(STREAMS)


def measure_dense(rig: Rig) -> Iterator[Row]:
    dense_model = checkpoint_folder(rig.models, rig.shape.dense())
    rig.pack(dense_model)
    with rig.forward_pass(rig.model) as mixture, rig.forward_pass(dense_model) as dense:
        _touch_every_expert(mixture)
        for case, target in DENSE_TARGETS.items():
            yield compare(
                f"{case.title}: of a dense model of the same active size",
                partial(mixture.measure, case),
                partial(dense.measure, case),
                rig.rounds(ROUNDS[case]),
                target,
            )


def with_bandwidth(row: Row, share: float) -> Row:
    """Decoding that is as fast as the memory allows needs no lead."""
    return replace(
        row,
        measured=f"{row.measured}; {share:.0%} of bandwidth",
        target=f"{row.target}, or {BANDWIDTH_TARGET:.0%} of bandwidth",
        met=row.met or share >= BANDWIDTH_TARGET,
    )


def read_bandwidth(build: Path, threads: int) -> float:
    limits = Limits(**json.loads(run([build / "bench-limits", str(threads)]).stdout))
    return statistics.median(limits.read_bytes_per_s)


def measure_peer(rig: Rig) -> Iterator[Row]:
    peer = _Peer(rig.peer_builds, rig.models, rig.threads)
    for shape in (rig.shape, rig.shape.thin()):
        peer.model(shape, QUANT)
    os.sync()  # Otherwise new files are written back during the timings.
    searched = SettingsCache(rig.work, peer, {"threads": rig.threads, "builds": peer.versions()})
    with rig.forward_pass(rig.model) as shoal:
        _touch_every_expert(shoal)
        for case, target in PEER_TARGETS.items():
            settings = searched.best(rig.shape, QUANT, case, search_again=False)
            work = shoal.prepare(case)
            rates, peer_rates = interleave(
                partial(shoal.measure, case),
                partial(peer.measure, rig.shape, QUANT, case, settings, 2),
                rig.rounds(ROUNDS[case]),
                budget_s=0,
            )
            row = ratio_row(f"{case.title}: of llama.cpp ({settings})", rates, peer_rates, target)
            if case.decodes:
                bytes_per_s = statistics.median(rates) * work.bytes_per_token
                row = with_bandwidth(row, bytes_per_s / read_bandwidth(rig.build, rig.threads))
            yield row
