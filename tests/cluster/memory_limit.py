"""A real memory cgroup for a test's own child processes, inside the cgroup that the test is in."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path("/sys/fs/cgroup")
LIMIT_FILES = ("memory.limit_in_bytes", "memory.max")  # Of versions 1 and 2.
SWAP_FILES = ("memory.swappiness", "memory.swap.max")


def _parent():
    """Version 2 gives no controller to the children of a cgroup that has processes, so there
    SHOAL_TEST_CGROUP must name one that was delegated."""
    if named := os.environ.get("SHOAL_TEST_CGROUP"):
        return Path(named)
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    places = {controllers: place.lstrip("/") for _, controllers, place in lines}
    return ROOT / "memory" / places["memory"] if "memory" in places else ROOT / places.get("", "")


@contextmanager
def memory_limit(limit_bytes, folder):
    """Gives the start of a command line whose program runs under the limit, with no swap, and
    pages files in the folder."""
    kind = subprocess.run(["stat", "-f", "-c", "%T", folder], capture_output=True, text=True).stdout
    if kind.strip() in ("tmpfs", "ramfs"):
        pytest.skip(f"{folder} is in memory; set TMPDIR to a folder on a disk")
    try:
        group = Path(tempfile.mkdtemp(prefix="shoal-test-", dir=_parent()))
    except OSError as error:
        pytest.skip(f"cannot make a memory cgroup: {error}")
    try:
        if not any((group / name).exists() for name in LIMIT_FILES):
            pytest.skip(f"{group.parent} gives no memory controller; set SHOAL_TEST_CGROUP")
        for names, value in ((LIMIT_FILES, limit_bytes), (SWAP_FILES, 0)):
            for path in filter(Path.exists, (group / name for name in names)):
                path.write_text(str(value))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
    finally:
        group.rmdir()
