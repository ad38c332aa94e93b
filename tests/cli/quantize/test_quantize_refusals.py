"""`shoal quantize` harms no file, and leaves none behind, whatever stops it."""

import fcntl
import os
import resource
import signal
import struct
import subprocess

import pytest

from tests.cli.quantize.tools import MODELS, TEXT, read_tensors, write_tensors

LLAMA = MODELS / "llama"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-o", "a.gguf"], "missing --type"),
        (["--type", "q4_0"], "missing -o FILE.gguf"),
        (["--type", "q4", "-o", "a.gguf"], "q4_k_m"),
        (["--type", "q4_0", "-o", "config.json"], "ends in .gguf"),
        (["--type", "q4_0", "-o", "a-00001-of-00002.gguf"], "one file is written"),
        (["--type", "q4_0", "-o", "a.gguf", "--override", "attention"], "--override"),
        (["--type", "q4_0", "-o", "a.gguf", "--override", "mlp=q9"], "q9"),
        (["--type", "f16", "-o", "a.gguf", "--calibration", TEXT], "does nothing for f16"),
    ],
)
def test_bad_usage(shoal, tools, arguments, cause):
    command = [shoal, "quantize", LLAMA, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tools.out.parent)
    tools.assert_refused(result, cause, exit_status=2)


@pytest.mark.parametrize("pattern", ["experts", "blk.7.attn_q", "atn_q"])
def test_an_override_that_matches_nothing(tools, pattern):
    result = tools.run(LLAMA, "q8_0", "--override", f"{pattern}=f16")
    tools.assert_refused(result, pattern)


def test_a_calibration_text_that_is_too_short(tools):
    result = tools.run(LLAMA, "q8_0", "--calibration", "-", input="A few words.")
    tools.assert_refused(result, "needs at least 64")


def test_a_missing_folder_is_not_made(tools):
    result = tools.run(LLAMA, "f16", out=tools.out.parent / "absent" / "model.gguf")
    tools.assert_refused(result, "there is no folder")


def test_an_existing_file_is_replaced_only_if_asked(tools):
    tools.out.write_text("precious")
    result = tools.run(LLAMA, "f16")
    assert (result.returncode, tools.out.read_text()) == (1, "precious")
    assert "--force replaces it" in result.stderr
    assert tools.run(LLAMA, "f16", "--force").returncode == 0
    assert tools.out.read_bytes().startswith(b"GGUF")
    assert list(tools.out.parent.iterdir()) == [tools.out]


def test_the_input_is_never_replaced(tools):
    tools.quantize(LLAMA, "f32")
    before = tools.out.read_bytes()
    link = tools.folder / "link.gguf"
    link.symlink_to(tools.out)
    result = tools.run(link, "f16", "--force")
    assert (result.returncode, tools.out.read_bytes()) == (1, before)
    assert "is the model itself" in result.stderr


def test_damaged_weights_leave_no_file(tools):
    folder = tools.wide("llama")
    tensors = read_tensors(folder / "model.safetensors")
    dtype, shape, data = tensors["lm_head.weight"]
    tensors["lm_head.weight"] = (dtype, shape, data[:-4] + struct.pack("<f", float("nan")))
    write_tensors(folder / "model.safetensors", tensors)
    tools.assert_refused(tools.run(folder, "q8_0"), "lm_head.weight holds a NaN")


def test_a_small_disk_is_refused_before_the_work(tools, small_disk):
    command = [*small_disk(tools.out.parent, "64k"), *tools.command(LLAMA, "f32")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    tools.assert_refused(result, "has only 64.0 KiB free")


def test_a_limit_on_file_sizes_leaves_no_file(tools):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (65536, 65536))

    tools.assert_refused(tools.run(LLAMA, "f32", preexec_fn=limit), "File too large")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_file(tools, number):
    """The kernel sends the signal as the draft is first written to, so there is no race."""
    command = ["env", "--default-signal"]  # A job in the background ignores SIGINT.
    command += ["sh", "-c", 'read go && exec "$@"', "sh", *tools.command(LLAMA, "f32")]
    folder = os.open(tools.out.parent, os.O_RDONLY)
    try:
        with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
            try:
                fcntl.fcntl(folder, fcntl.F_NOTIFY, fcntl.DN_MODIFY)
            except OSError as error:
                pytest.skip(f"this kernel cannot signal a folder's changes: {error}")
            fcntl.fcntl(folder, fcntl.F_SETSIG, number)
            fcntl.fcntl(folder, fcntl.F_SETOWN, process.pid)
            process.communicate(b"\n", timeout=120)
    finally:
        os.close(folder)
    assert process.returncode == -number
    assert list(tools.out.parent.iterdir()) == []
