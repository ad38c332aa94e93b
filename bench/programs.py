"""Runs the programs under measurement, and reports progress and failures."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

Command = Sequence[str | Path]

TIMEOUT_S = 1800


class BenchError(Exception):
    """Its message names the cause, for the person running the benchmark."""


def note(message: str) -> None:
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)


def failure(command: Command, what: str, log: str = "") -> BenchError:
    last_lines = "\n".join(log.splitlines()[-10:])
    return BenchError(f"{shlex.join(map(str, command))} {what}\n{last_lines}".rstrip())


def run(command: Command) -> subprocess.CompletedProcess[str]:
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise failure(command, f"did not finish: {error}") from error
    if result.returncode != 0:
        raise failure(command, f"exited with status {result.returncode}", result.stderr)
    return result


def drop_from_page_cache(paths: Iterable[Path]) -> None:
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
