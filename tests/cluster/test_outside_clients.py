"""A real model gives sensible text to grpcurl, to grpcio and to the documented example."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.cluster.harness import SOURCE_DIR, TIMEOUT_S, Server, merge, pb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def server(shoal, hub_model):
    hub_model(MODEL)
    with Server(shoal, MODEL, "--quant", "q8_0") as server:
        yield server


def grpcurl(*arguments):
    if shutil.which("grpcurl") is None:
        pytest.skip("grpcurl is not on PATH")
    command = ["grpcurl", "-plaintext", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_grpcio_streams_an_answer_that_ends_by_itself(server):
    response = merge(server.generate(model=MODEL, prompt=QUESTION, max_tokens=100))
    assert "Paris" in response.text and "<|" not in response.text
    assert response.finish_reason == pb.FINISH_REASON_STOP


def test_grpcurl_streams_by_reflection(server):
    services = grpcurl(server.address, "list").split()
    assert "shoal.v1.Inference" in services and "shoal.internal.Worker" not in services
    request = {"prompt": "The capital of France is", "max_tokens": 8, "temperature": 0, "seed": 0}
    output = grpcurl("-d", json.dumps(request), server.address, "shoal.v1.Inference/Generate")
    messages = json.loads("[" + output.replace("\n}\n{", "\n},{") + "]")
    text = "".join(message.get("text", "") for message in messages)
    assert text == server.complete(**request).text and "Paris" in text
    assert messages[0]["requestId"] and messages[-1]["usage"]["generatedTokens"] <= 8


def test_python_example_in_the_docs_runs(server):
    page = (SOURCE_DIR / "docs" / "api.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    result = subprocess.run(
        [sys.executable, "-B", "-c", example.replace("127.0.0.1:50051", server.address)],
        cwd=SOURCE_DIR / "proto",
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
    )
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout
