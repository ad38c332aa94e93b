"""--quant on a checkpoint that is quantised already never rounds twice in silence."""

import json
import subprocess

from tests.cli.quantize.tools import TEXT


def score(tools, *options):
    command = [tools.shoal, "perplexity", tools.out, TEXT, "--json", "--threads", "1", *options]
    command += ["--context", "24", "--windows", "1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=True)
    return json.loads(result.stdout)["perplexity"], result.stderr


def test_only_a_smaller_type_rounds_again_and_both_cases_are_told(tools):
    tools.quantize(tools.wide("llama"), "q4_k_m")
    as_stored, _ = score(tools)

    perplexity, log = score(tools, "--quant", "q4_k_m")
    assert perplexity == as_stored
    assert "quantised already" not in log

    perplexity, log = score(tools, "--quant", "q8_0")
    assert perplexity == as_stored
    assert "keep their types" in log
    assert "a second time" not in log

    perplexity, log = score(tools, "--quant", "q2_k")
    assert perplexity != as_stored
    assert "q2_k rounds them a second time" in log


def test_calibration_does_not_repeat_a_warning(tools):
    source = tools.folder / "source.gguf"
    tools.quantize(tools.wide("llama"), "q8_0", out=source)
    report = tools.quantize(source, "q4_0", "--calibration", TEXT, "--calibration-tokens", "64")
    assert report["log"].count("rounds them a second time") == 1
