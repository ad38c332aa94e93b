"""The benchmarks of quantised checkpoints time what they name, and can be resumed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench.cluster.rig import Row
from bench.gguf_files import gguf_file
from bench.programs import BenchError
from bench.quant.command import PARTS, QUICK, Ledger
from bench.quant.files import GgufMaker


@pytest.fixture
def quantize():
    pytest.importorskip("gguf", reason="only the benchmarks install it")
    if not (found := shutil.which("llama-quantize")):
        pytest.skip("llama-quantize is not on the PATH")
    return Path(os.path.abspath(found))


def test_only_whole_subjects_of_the_same_setup_are_resumed(tmp_path):
    path, row = tmp_path / "results.json", Row("decode", "90%", "85%", True, [{"rate": 1.0}])

    def interrupted():
        yield row
        raise KeyboardInterrupt

    ledger = Ledger(path, {"threads": 2})
    assert list(ledger.rows("whole", lambda: iter([row]), resume=True)) == [row]
    with pytest.raises(KeyboardInterrupt):
        list(ledger.rows("cut", interrupted, resume=True))
    ledger = Ledger(path, {"threads": 2})
    assert list(ledger.rows("whole", lambda: iter([]), resume=True)) == [row]
    assert list(ledger.rows("cut", lambda: iter([]), resume=True)) == []
    assert list(ledger.rows("whole", lambda: iter([]), resume=False)) == []
    with pytest.raises(BenchError, match="was measured with"):
        Ledger(path, {"threads": 4})


@pytest.mark.parametrize("recipe", ["q4_k_m", "q2_k"])
def test_a_pooled_file_has_the_types_of_one_that_llama_quantize_writes(quantize, tmp_path, recipe):
    import gguf

    real = tmp_path / "real.gguf"
    source = gguf_file(tmp_path, QUICK, "bf16", quantize)
    subprocess.run([quantize, source, real, recipe, "1"], check=True, capture_output=True)
    real_types, pooled_types = (
        {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}
        for path in (real, GgufMaker(tmp_path, quantize).file(QUICK, recipe))
    )
    assert pooled_types == real_types and len(set(real_types.values())) > 2


@pytest.mark.full
def test_every_part_runs_in_quick_mode(shoal, source_dir, quantize, tmp_path):
    command = [sys.executable, "-m", "bench", "quant", "--quick", "--json", "--threads", "1"]
    command += ["--build", shoal.parent, "--work", tmp_path, "--peer", f"path={quantize.parent}"]
    command += ["--only", "q4_k_m", "gptq-act-order", "awq", "q4_0-pure"]
    result = subprocess.run(command, cwd=source_dir, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert {row["part"].split()[0] for row in rows if row["samples"]} == PARTS.keys()
