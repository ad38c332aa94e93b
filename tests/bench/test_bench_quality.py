"""The comparison of quantisers runs against the real binary, and llama.cpp's where it is."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.quantize.tools import Tools


def compare(shoal, source_dir, work, model, *options):
    command = [sys.executable, "-m", "bench", "quality", model, "--json", "--threads", "1"]
    command += ["--windows", "1", "--build", shoal.parent, "--work", work, *options]
    result = subprocess.run(command, cwd=source_dir, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {(row["type"], row["maker"]): row for row in map(json.loads, result.stdout.splitlines())}


def test_fewer_bits_give_a_smaller_file_and_more_divergence(shoal, source_dir, tmp_path):
    tools = Tools(shoal, tmp_path)
    tools.quantize(tools.wide("llama"), "f32")
    rows = compare(shoal, source_dir, tmp_path, tools.out, "--type", "q6_k", "q2_k")
    fine, coarse = rows["q6_k", "shoal"], rows["q2_k", "shoal"]
    assert coarse["file_bytes"] < fine["file_bytes"]
    assert coarse["kl_divergence"] > 10 * fine["kl_divergence"] > 0


@pytest.mark.full
def test_a_real_model_is_no_larger_and_no_worse_than_llama_quantize_makes_it(
    shoal, source_dir, tmp_path, hub_model
):
    peer = shutil.which("llama-quantize")
    if not peer:
        pytest.skip("llama-quantize is not on the PATH")
    tools = Tools(shoal, tmp_path)
    tools.quantize(hub_model("distilbert/distilgpt2"), "f16")
    text = tmp_path / "calibration.txt"
    text.write_text(" ".join((source_dir / "LICENSE").read_text().split()))
    options = ["--type", "q3_k_m", "--peer", f"peer={Path(peer).parent}", "--calibration", text]
    rows = compare(shoal, source_dir, tmp_path, tools.out, *options)
    ours, theirs = rows["q3_k_m", "shoal"], rows["q3_k_m", "llama-quantize"]
    assert ours["file_bytes"] <= theirs["file_bytes"]
    assert ours["kl_divergence"] < theirs["kl_divergence"]
    calibrated = rows["q3_k_m", "shoal, calibrated"]
    theirs_calibrated = rows["q3_k_m", "llama-quantize, imatrix"]
    assert calibrated["file_bytes"] <= theirs_calibrated["file_bytes"]
    assert calibrated["kl_divergence"] < theirs_calibrated["kl_divergence"]
    assert calibrated["kl_divergence"] < ours["kl_divergence"]
