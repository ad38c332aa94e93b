"""The options of `python -m bench quant`, and the results that it keeps between runs."""

import argparse
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from bench.arguments import add_peer_option, positive
from bench.cluster.rig import Row
from bench.programs import BenchError, drop_from_page_cache, note, run
from bench.quant.files import ALL_Q4_0, F16_HEAD_Q4_0, FORMATS
from bench.quant.parts import (
    PooledPeer,
    Rig,
    measure_format,
    measure_kv,
    measure_peer,
    measure_type,
)
from bench.results import write_json
from bench.search import SettingsCache
from bench.session import cpu_name
from bench.shapes import LARGE
from bench.table import print_parts

QUICK = replace(
    LARGE,
    name="quant-quick",
    layers=2,
    hidden_size=256,
    mlp_size=256,
    heads=4,
    kv_heads=1,
    vocab_size=1024,
    special_tokens=2,
    merges=900,
    thinning=2,
)


@dataclass(frozen=True)
class Part:
    measure: Callable[[Rig, str], Iterator[Row]]
    subjects: tuple[str, ...]
    baselines: tuple[str, ...] = ()
    rarer: tuple[str, ...] = ()  # Subjects that run only when --only names them.


PARTS = {
    "peer": Part(measure_peer, ("q4_k_m", "q5_k_m", "q6_k", "q2_k")),
    "formats": Part(measure_format, FORMATS, baselines=(F16_HEAD_Q4_0, ALL_Q4_0)),
    "types": Part(
        measure_type,
        ("f32", "f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0", "q3_k_m", "q2_k"),
        rarer=("bf16", "q5_1", "q5_0", "q4_1", "iq4_nl", "iq4_xs"),
    ),
    "kv": Part(measure_kv, (ALL_Q4_0,)),
}


class Ledger:
    """The rows of each subject, saved as soon as it has been measured."""

    def __init__(self, path: Path, setup: dict[str, Any]) -> None:
        self._path = path
        self._saved: dict[str, Any] = {"setup": setup}
        try:
            if path.exists():
                self._saved = json.loads(path.read_text())
        except ValueError as error:
            raise BenchError(f"cannot read results from {path}: {error}") from error
        if self._saved.get("setup") != setup:
            raise BenchError(f"{path} was measured with {self._saved.get('setup')}; move it away")

    def rows(self, key: str, measure: Callable[[], Iterator[Row]], resume: bool) -> Iterator[Row]:
        if resume and key in self._saved:
            yield from (Row(**row) for row in self._saved[key])
            return
        rows = []
        for row in measure():
            rows.append(asdict(row))
            yield row
        self._saved[key] = rows
        write_json(self._path, self._saved)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    subjects = sorted({name for part in PARTS.values() for name in part.subjects + part.rarer})
    add_peer_option(parser)
    add("--part", nargs="+", choices=list(PARTS), default=list(PARTS), help="default: all")
    add("--only", nargs="+", type=str.lower, choices=subjects, help="these types or formats")
    add("--prepare", action="store_true", help="only write and pack the models; times nothing")
    add("--resume", action="store_true", help="print the saved figures, and measure the rest")
    add("--rounds", type=positive, help="for every figure; each gives two pairs (default: 1 or 2)")
    add("--json", action="store_true", help="print an object for each figure, with its samples")
    add("--quick", action="store_true", help="checks that it runs, on a small shape; not to quote")


def _choose(options: argparse.Namespace) -> list[tuple[str, str]]:
    chosen = [
        (name, subject)
        for name in options.part
        for subject in PARTS[name].subjects + PARTS[name].rarer
        if subject in (options.only or PARTS[name].subjects)
    ]
    if not chosen:
        raise BenchError(f"no chosen part measures {' or '.join(options.only)}")
    return chosen


def _prepare(rig: Rig, chosen: list[tuple[str, str]]) -> None:
    """Leaves every file on disk alone, so that each engine reads its own back as it prefers."""
    names = [name for part, subject in chosen for name in (subject, *PARTS[part].baselines)]
    files = [rig.model(name) for name in dict.fromkeys(names)]
    files += [rig.peer.model(rig.shape.thin(), name) for part, name in chosen if part == "peer"]
    for name in dict.fromkeys(names):
        note(f"packing {name}")
        run([*rig.command(name), "--paced", "--json"])
    folders = [rig.packs, *filter(Path.is_dir, files)]
    drop_from_page_cache([*files, *(path for folder in folders for path in folder.rglob("*"))])


def act(options: argparse.Namespace) -> None:
    if not options.peer:
        raise BenchError("llama-quantize makes the files: give --peer NAME=FOLDER")
    for program in ("shoal", "bench-limits"):
        if not (options.build / program).is_file():
            raise BenchError(f"{options.build} has no {program}; build the release preset")
    chosen = _choose(options)
    options.work.mkdir(parents=True, exist_ok=True)
    peer = PooledPeer(dict(options.peer), options.work / "models", options.threads)
    setup = {"cpu": cpu_name(), "threads": options.threads, "builds": peer.versions()}
    rig = Rig(
        build=options.build,
        packs=options.work / "quant-packs",
        shape=QUICK if options.quick else LARGE,
        peer=peer,
        settings=SettingsCache(options.work, peer, setup, short=True),
        fixed_rounds=options.rounds or (1 if options.quick else None),
    )
    if options.prepare:
        _prepare(rig, chosen)
        return
    ledger = Ledger(options.work / f"quant-{rig.shape.name}.json", setup)

    def rows(part: str, subject: str, rig: Rig) -> Iterator[Row]:
        measure = functools.partial(PARTS[part].measure, rig, subject)
        return ledger.rows(f"{part} {subject}", measure, options.resume)

    measures = {" ".join(each): functools.partial(rows, *each) for each in chosen}
    print_parts(measures, rig, options.work / "quant.log", "part" if options.json else None)
