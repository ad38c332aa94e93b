"""Finds llama.cpp's fastest build and settings for each case, and remembers them."""

import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from bench.cases import Case
from bench.peer import Peer, Settings
from bench.programs import BenchError, note
from bench.results import write_json
from bench.shapes import Shape

# Tried one at a time on the best so far, after every build with and without flash attention.
VARIATIONS: dict[str, list[dict[str, Any]]] = {
    "prefill": [{"ubatch": 256}, {"ubatch": 128}, {"repack": False}],
    "decode": [{"mmap": False}, {"repack": False}],
    "depth": [{"mmap": False}],
    "streams": [{"unified_kv": True}, {"repack": False}],
}
TRIAL_TOKENS = {"prefill": 512, "decode": 32, "depth": 8, "streams": 4}
SECOND_CHANCES = 3
# A short search tries these after every build with flash attention, and gives no second chance.
SHORT_VARIATIONS: dict[str, list[dict[str, Any]]] = {
    "prefill": [{"flash_attention": False}, {"ubatch": 128}],
    "decode": [{"flash_attention": False}, {"mmap": False}, {"repack": False}],
}


def _search(
    peer: Peer, shape: Shape, weight_type: str, case: Case, short: bool
) -> dict[Settings, float]:
    trial = replace(case, tokens=TRIAL_TOKENS[case.name])
    rates: dict[Settings, float] = {}

    def attempt(settings: Settings) -> None:
        count = 3 if case.decodes else 2
        try:
            samples = peer.measure(shape.thin(), weight_type, trial, settings, count)
            rates[settings] = max(rates.get(settings, 0.0), *samples)
        except BenchError as error:
            note(f"leaving out {settings}: {error}")

    for flash_attention in (True,) if short else (True, False):
        for build in peer.builds:
            attempt(Settings(build, flash_attention))
    if not rates:
        raise BenchError(f"no build of llama.cpp ran the {case.name} case")
    for variation in (SHORT_VARIATIONS if short else VARIATIONS)[case.name]:
        if "repack" not in variation or weight_type not in ("f16", "bf16"):
            attempt(replace(max(rates, key=rates.__getitem__), **variation))
    # A slow moment on the machine must not cost llama.cpp its best setting.
    for settings in [] if short else sorted(rates, key=rates.__getitem__)[-SECOND_CHANCES:]:
        attempt(settings)
    return rates


class SettingsCache:
    """One file in the folder for each setup: a CPU, a thread count and a set of builds."""

    def __init__(
        self, folder: Path, peer: Peer, setup: dict[str, Any], short: bool = False
    ) -> None:
        setup = setup | {"short": True} if short else setup
        digest = hashlib.sha256(json.dumps(setup, sort_keys=True).encode()).hexdigest()
        self._path = folder / f"peer-settings-{digest[:8]}.json"
        self._peer, self._setup, self._short = peer, setup, short
        self._trials: dict[str, list[Any]] = (
            json.loads(self._path.read_text())["trials"] if self._path.exists() else {}
        )

    def best(self, shape: Shape, weight_type: str, case: Case, search_again: bool) -> Settings:
        key = f"{shape.name} {weight_type} {case.name}"
        if search_again or key not in self._trials:
            note(f"{key}: searching llama.cpp's settings")
            rates = _search(self._peer, shape, weight_type, case, self._short)
            self._trials[key] = [
                {"settings": asdict(settings), "tokens_per_s": rate}
                for settings, rate in rates.items()
            ]
            write_json(self._path, {"setup": self._setup, "trials": self._trials})
        fastest = max(self._trials[key], key=lambda trial: trial["tokens_per_s"])
        return Settings(**fastest["settings"])
