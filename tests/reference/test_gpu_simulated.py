"""The whole CUDA backend, in the simulator, against float64 and the CPU."""

import os
import subprocess

import pytest

from tests.cluster.harness import Server

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A change to any result needs a new NUMERICS_VERSION, in kernels/cuda/cuda_backend.c.
NUMERICS_CLASS, DIGEST = "cuda-sim-2", "45102ef28afb98ca"


@pytest.mark.parametrize("orders", [(1, 2), pytest.param((1, 3, 4, 5, 6), marks=pytest.mark.full)])
def test_selftest_has_one_digest_across_thread_orders_and_sm_counts(shoal_sim, orders):
    outputs = set()
    for order in orders:
        env = os.environ | {"SHOAL_SIM_SEED": str(order), "SHOAL_SIM_SM_COUNT": str(2 * order - 1)}
        command = [shoal_sim, "selftest", "--device", "cuda:0"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600, env=env)
        assert result.returncode == 0, result.stdout + result.stderr
        outputs.add(result.stdout)
    (output,) = outputs
    assert output.count("\nok       models") == 7
    assert f"numerics class {NUMERICS_CLASS}," in output
    assert output.splitlines()[-1] == f"digest {DIGEST}"


@pytest.mark.full
def test_a_real_model_answers_as_on_the_cpu(shoal_sim, hub_model):
    def answer(device):
        flags = ["--device", device, "--max-context", 256, "--max-batch", 2]
        with Server(shoal_sim, hub_model(SMOLLM2), *flags) as server:
            prompt = "The capital of France is"
            return server.complete(prompt=prompt, max_tokens=3, temperature=0, top_logprobs=1)

    cpu, gpu = answer("cpu"), answer("cuda:0")
    assert gpu.text == cpu.text and "Paris" in gpu.text
    expected = [token.logprob for token in cpu.logprobs]
    assert len(expected) == 3
    assert [token.logprob for token in gpu.logprobs] == pytest.approx(expected, abs=0.05)
