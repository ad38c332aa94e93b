"""One run of the benchmark over the chosen shapes, types and cases."""

import hashlib
import itertools
import json
import os
import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.cases import CASES, Case
from bench.checkpoints import checkpoint_folder
from bench.pairs import PacedShoal, interleave, paced_shoal
from bench.peer import Peer, Settings
from bench.programs import BenchError, Command, note, run
from bench.results import Limits, Results, Speed
from bench.search import SettingsCache
from bench.serving import measure_serving
from bench.shapes import QUANTISED_TYPES, Shape

SERVE_CASE = "serve"


@dataclass(frozen=True)
class Plan:
    work: Path
    results_path: Path
    build: Path
    peer_builds: dict[str, Path]
    threads: int
    shapes: list[Shape]
    types: list[str]
    cases: list[str]
    min_rounds: int
    seconds_per_case: float
    resume: bool
    search_again: bool


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    name, family, model = (
        re.search(rf"^{field}\s*: (.*)", cpuinfo, re.MULTILINE)
        for field in ("model name", "cpu family", "model")
    )
    if name and family and model:
        return f"{name[1]} (family {family[1]}, model {model[1]})"
    return platform.machine()


class Session:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._models = plan.work / "models"
        self._configurations = list(itertools.product(plan.shapes, plan.types))
        self._timed_cases = [CASES[name] for name in plan.cases if name != SERVE_CASE]
        self._peer = Peer(plan.peer_builds, self._models, plan.threads)
        self._setup = {"cpu": cpu_name(), "threads": plan.threads, "builds": self._peer.versions()}
        plan.work.mkdir(parents=True, exist_ok=True)
        self._settings = SettingsCache(plan.work, self._peer, self._setup)
        self._shoal = plan.work / "shoal"

    def prepare(self) -> None:
        """Writes the model files. It times nothing, so the machine may be busy."""
        for shape, weight_type in self._configurations:
            checkpoint_folder(self._models, shape, weight_type)
            for variant in (shape, shape.thin()) if self._timed_cases else ():
                self._peer.model(variant, weight_type)
                self._peer.donor(variant)

    def measure(self) -> Results:
        results = self._earlier_results()
        digest = self._copy_shoal()
        self.prepare()
        for index, (shape, weight_type) in enumerate(self._configurations, 1):
            key = f"{shape.name} {weight_type}"
            note(f"{key} ({index} of {len(self._configurations)})")
            self._measure_speeds(results, digest, shape, weight_type)
            if SERVE_CASE in self._plan.cases and not (
                self._plan.resume and key in results.serving
            ):
                note(f"{key} {SERVE_CASE}: starting and loading a server")
                arguments = self._model_arguments(shape, weight_type)
                results.serving[key] = measure_serving(
                    self._shoal, digest, arguments, shape, weight_type, self._plan.work
                )
                results.save(self._plan.results_path)
        return results

    def _earlier_results(self) -> Results:
        path = self._plan.results_path
        results = Results.load(path) if path.exists() else Results(self._setup)
        if results.setup != self._setup:
            raise BenchError(f"{path} was measured with {results.setup}; name another --results")
        return results

    def _copy_shoal(self) -> str:
        """Lets the source be rebuilt during a run. Returns the binary's digest."""
        for program in ("shoal", "bench-limits"):
            if not (self._plan.build / program).is_file():
                raise BenchError(f"{self._plan.build} has no {program}; build the release preset")
        self._shoal.unlink(missing_ok=True)
        shutil.copy(self._plan.build / "shoal", self._shoal)
        return hashlib.sha256(self._shoal.read_bytes()).hexdigest()[:12]

    def _model_arguments(self, shape: Shape, weight_type: str) -> Command:
        folder = checkpoint_folder(self._models, shape, weight_type)
        quant = ["--quant", weight_type] if weight_type in QUANTISED_TYPES else []
        return [folder, *quant, "--threads", str(self._plan.threads)]

    def _measure_speeds(
        self, results: Results, digest: str, shape: Shape, weight_type: str
    ) -> None:
        plan, key = self._plan, f"{shape.name} {weight_type}"
        cases = [
            case
            for case in self._timed_cases
            if not (plan.resume and f"{key} {case.name}" in results.speeds)
        ]
        if not cases:
            return
        os.sync()  # Otherwise new files are written back during the timings.
        limits = run([plan.build / "bench-limits", str(plan.threads)])
        results.limits[key] = Limits(**json.loads(limits.stdout))
        arguments = [*self._model_arguments(shape, weight_type), "--cache-dir", plan.work / "packs"]
        best = [self._settings.best(shape, weight_type, case, plan.search_again) for case in cases]
        with paced_shoal([self._shoal, "bench", *arguments]) as shoal:
            for case, settings in zip(cases, best, strict=True):
                speed = self._compare(shoal, digest, shape, weight_type, case, settings)
                results.speeds[f"{key} {case.name}"] = speed
                results.save(plan.results_path)
                note(
                    f"{key} {case.name}: {median(speed.shoal_rates):.1f} against "
                    f"{median(speed.peer_rates):.1f} tok/s ({settings}), "
                    f"{speed.median_ratio():.2f} times, in {len(speed.peer_rates)} pairs"
                )

    def _compare(
        self,
        shoal: PacedShoal,
        digest: str,
        shape: Shape,
        weight_type: str,
        case: Case,
        settings: Settings,
    ) -> Speed:
        work = shoal.prepare(case)
        shoal_rates, peer_rates = interleave(
            lambda: shoal.measure(case),
            lambda: self._peer.measure(shape, weight_type, case, settings, count=2),
            self._plan.min_rounds,
            self._plan.seconds_per_case,
        )
        return Speed(digest, str(settings), work, shoal_rates, peer_rates)
