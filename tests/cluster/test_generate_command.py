"""`shoal generate` against a real server."""

import os
import socket
import subprocess

import pytest

from tests.cluster.harness import TIMEOUT_S, TINY_END_TOKEN

BASE_FLAGS = ["--max-tokens", "100", "--seed", "5", "--ignore-eos"]
BASE_FIELDS = {"max_tokens": 100, "seed": 5, "ignore_eos": True, "logits_digest": True}


def test_json_is_the_documented_object(tiny):
    seed = 2**64 - 1
    expected = tiny.complete(prompt="hi", **BASE_FIELDS | {"seed": seed})
    assert tiny.generate_json("hi", *BASE_FLAGS, "--seed", str(seed), "--model", "tiny") == {
        "text": expected.text,
        "token_ids": expected.token_ids,
        "finish_reason": "length",
        "seed": seed,
        "prompt_tokens": expected.usage.prompt_tokens,
        "cached_tokens": 0,
        "draft_accepted": 0,
        "logits_digest": expected.logits_digest,
        "workers": ["worker-0"],
    }


def test_text_is_the_answer_and_a_newline(tiny):
    result = tiny.run_generate(*BASE_FLAGS, "--", "--hi")
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout.decode() == tiny.complete(prompt="--hi", **BASE_FIELDS).text + "\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompt_comes_from_standard_input(tiny, encoding):
    prompt = "naïve\nlines\n"
    output = tiny.generate_json("-", *BASE_FLAGS, input=prompt.encode(encoding))
    assert output["logits_digest"] == tiny.complete(prompt=prompt, **BASE_FIELDS).logits_digest


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", 0),
        ("top_k", 2),
        ("top_p", 0.25),
        ("min_p", 0.75),
        ("repetition_penalty", 2),
        ("presence_penalty", -2),
        ("frequency_penalty", 2),
    ],
)
def test_sampling_flag_reaches_the_sampler(tiny, field, value):
    output = tiny.generate_json("hi", *BASE_FLAGS, "--" + field.replace("_", "-"), str(value))
    expected = tiny.complete(prompt="hi", **BASE_FIELDS, **{field: value})
    assert output["token_ids"] == expected.token_ids
    assert output["token_ids"] != tiny.complete(prompt="hi", **BASE_FIELDS).token_ids


@pytest.mark.parametrize(
    ("flags", "token_ids"),
    [
        (["--logit-bias", "0=100", "--stop", "never", "--stop", "!!!"], [0, 0, 0]),
        (["--logit-bias", "0=100", "--logit-bias", "1=-5", "--stop-token-id", "0"], [0]),
        (["--logit-bias", f"{TINY_END_TOKEN}=100"], [TINY_END_TOKEN]),
    ],
)
def test_stops(tiny, flags, token_ids):
    output = tiny.generate_json("hi", *flags)
    assert (output["token_ids"], output["text"], output["finish_reason"]) == (token_ids, "", "stop")


def test_cache_salt_separates_prefixes(tiny):
    flags = ["?" * 40, "--max-tokens", "1", "--cache-salt"]
    assert [tiny.generate_json(*flags, salt)["cached_tokens"] for salt in "aab"] == [0, 32, 0]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ([], 2, "PROMPT"),
        (["hi", "--temperature", "nan"], 2, "--temperature"),
        (["hi", "--top-p", "2"], 2, "--top-p"),
        (["hi", "--max-tokens", "0"], 2, "--max-tokens"),
        (["hi", "--logit-bias", "7"], 2, "ID=X"),
        (["hi", "--logit-bias", "7=nan"], 2, "ID=X"),
        (["hi", "--stop-token-id", "4294967296"], 2, "--stop-token-id"),
        (["hi", "--server", "no-port"], 2, "--server"),
        ([""], 1, "INVALID_ARGUMENT: the prompt is empty"),
        ([b"\xff"], 1, "UTF-8"),
        (["!" * 5000], 1, "too long"),
        (["hi", "--model", "\x1b[2J"], 1, 'NOT_FOUND: there is no model "\\x1b[2J"'),
    ],
)
def test_failure_has_a_cause_and_an_exit_status(tiny, arguments, status, cause):
    result = tiny.run_generate("--json", *arguments)
    assert (result.returncode, result.stdout) == (status, b"")
    assert cause in result.stderr.decode()


@pytest.mark.parametrize(
    ("listening", "flags", "cause"),
    [(False, [], "shoal serve MODEL"), (True, ["--timeout", "0.2"], "DEADLINE_EXCEEDED")],
)
def test_absent_or_silent_server(shoal, listening, flags, cause):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        command = [shoal, "generate", "hi", "--server", f"127.0.0.1:{port.getsockname()[1]}"]
        result = subprocess.run(command + flags, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert result.returncode == 1 and cause in result.stderr


def test_closed_output_ends_the_command(tiny):
    reader, writer = os.pipe()
    os.close(reader)
    command = [tiny.shoal, "generate", "hi", "--server", tiny.address, "--ignore-eos"]
    with open(writer, "wb") as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, timeout=TIMEOUT_S)
    assert result.returncode == 1 and b"standard output" in result.stderr
