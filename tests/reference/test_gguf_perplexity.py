"""A real model, quantised by llama-quantize, has llama-perplexity's perplexity in shoal."""

import json
import subprocess

import pytest

from tests.cli.quantize.tools import TEXT, Tools
from tests.reference.llama_cpp import PeerPredictions, run_peer

CONTEXT = 512
WINDOWS = 8


@pytest.mark.full
def test_smollm2_at_q4_k_m(shoal, hub_model, source_dir, tmp_path):
    """GPT-2 is no test: on its output head, llama.cpp's own builds differ by more than this."""
    text, model = tmp_path / "text.txt", tmp_path / "q4_k_m.gguf"
    text.write_bytes(TEXT.read_bytes() + (source_dir / "LICENSE").read_bytes())
    tools = Tools(shoal, tmp_path)
    tools.quantize(hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), "f16")
    run_peer("llama-quantize", tools.out, model, "q4_k_m", 1)
    theirs = PeerPredictions(model, text, CONTEXT, WINDOWS)

    command = [shoal, "perplexity", model, text, "--json", "--scoring", "llama.cpp"]
    command += ["--context", str(CONTEXT), "--threads", "1"]
    ours = json.loads(subprocess.check_output(command, timeout=600))
    print(f"perplexity: llama.cpp {theirs.perplexity()}, shoal {ours['perplexity']}")
    assert ours["scored_tokens"] == len(theirs.targets)
    assert ours["perplexity"] == pytest.approx(theirs.perplexity(), rel=0.005)
