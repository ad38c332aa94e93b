"""What the benchmarks of mixtures share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.cases import CASES
from bench.moe.shapes import QwenShape
from bench.pairs import PacedShoal, paced_shoal
from bench.parallel import rig as parallel
from bench.parallel.rig import QUANT
from bench.programs import drop_from_page_cache


@dataclass(frozen=True)
class Rig(parallel.Rig):
    """Its servers run the mixture."""

    shape: QwenShape
    threads: int  # Of an engine that has the machine to itself.

    @property
    def models(self) -> Path:
        return self.model.parent

    def pack(self, model: Path) -> None:
        """Leaves the packs on disk alone, as after a reboot.

        Next to a large checkpoint in the page cache a new pack gets few huge pages, and a small one
        gets them all. Read back, each does."""
        with self.forward_pass(model):
            pass
        packs = Path(os.environ["SHOAL_CACHE_DIR"]).rglob("*")
        drop_from_page_cache([*model.iterdir(), *packs])

    @contextmanager
    def forward_pass(self, model: Path) -> Iterator[PacedShoal]:
        command = [self.shoal, "bench", model, "--quant", QUANT, "--threads", str(self.threads)]
        with paced_shoal([str(word) for word in command]) as shoal:
            shoal.prepare(CASES["decode"])
            yield shoal
