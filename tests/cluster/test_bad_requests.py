"""Bad requests get a status and a cause, and disturb nothing."""

import math

import pytest
from grpc import StatusCode

from tests.cluster.harness import (
    TIMEOUT_S,
    TINY_CONTEXT,
    TINY_VOCAB,
    answer,
    failure_of,
    long_request,
    pb,
)

BAD_FIELDS = [
    ({"prompt": ""}, "prompt is empty"),
    ({"prompt_token_ids": [1]}, "not both"),
    ({"prompt": "", "prompt_token_ids": [1, TINY_VOCAB]}, "prompt_token_ids[1] is 265"),
    ({"prompt": "", "prompt_token_ids": [1] * TINY_CONTEXT}, "too long: it has 4096 tokens"),
    ({"prompt": "!" * (TINY_CONTEXT - 1)}, "too long: it has 4096 tokens"),
    ({"prompt": "word " * 1_000_000}, "too long: it has over 4096 tokens"),
    ({"max_tokens": 0}, "max_tokens is 0"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": math.inf}, "temperature"),
    ({"top_p": 1.5}, "top_p"),
    ({"min_p": -0.1}, "min_p"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"presence_penalty": 3}, "presence_penalty"),
    ({"frequency_penalty": -3}, "frequency_penalty"),
    *[
        ({name: math.nan}, name)
        for name in ["temperature", "top_p", "min_p"]
        + [f"{kind}_penalty" for kind in ["repetition", "presence", "frequency"]]
    ],
    ({"logit_bias": {1: math.nan}}, "logit_bias"),
    ({"logit_bias": {1: 101}}, "logit_bias"),
    ({"logit_bias": {TINY_VOCAB: 1}}, "logit_bias"),
    ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
    ({"top_logprobs": 21}, "top_logprobs"),
    ({"stop": ["a", ""]}, "stop[1] is empty"),
    ({"stop": ["a"] * 65}, "at most 64"),
    ({"stop": ["a" * 1025]}, "at most 1024"),
    ({"stop_token_ids": [TINY_VOCAB]}, "stop_token_ids[0] is 265"),
    ({"stop_token_ids": [1] * 129}, "at most 128"),
    ({"cache_salt": "a" * 1025}, "cache_salt"),
]


def call_raw(server, method, payload):
    call = server.channel.unary_unary(f"/shoal.v1.Inference/{method}")
    return failure_of(lambda: call(payload, timeout=TIMEOUT_S))


@pytest.mark.parametrize(("fields", "cause"), BAD_FIELDS, ids=[cause for _, cause in BAD_FIELDS])
def test_bad_field_is_named(tiny, fields, cause):
    fields = {"prompt": "a"} | fields
    status, message = failure_of(lambda: tiny.complete(**fields))
    assert status == StatusCode.INVALID_ARGUMENT and cause in message
    assert failure_of(lambda: next(tiny.generate(**fields))) == (status, message)


def test_values_at_the_limits_are_taken(tiny):
    response = tiny.complete(
        prompt="!" * (TINY_CONTEXT - 2),
        stop=["a" * 1024] * 64,
        stop_token_ids=[TINY_VOCAB - 1] * 128,
        cache_salt="a" * 1024,
        top_logprobs=20,
        top_k=2**32 - 1,
        seed=2**64 - 1,
    )
    assert (len(response.token_ids), response.seed) == (1, 2**64 - 1)


@pytest.mark.parametrize(
    ("method", "request_with_marker", "cause"),
    [
        ("Complete", pb.GenerateRequest(prompt="ab@@"), "offset 2"),
        ("Complete", pb.GenerateRequest(prompt="a" * 3000 + "@@"), "offset 3000"),
        ("Complete", pb.GenerateRequest(prompt="a", model="@@"), "model"),
        ("Complete", pb.GenerateRequest(prompt="a", stop=["@@"]), "stop[0]"),
        ("Complete", pb.GenerateRequest(prompt="a", cache_salt="@@"), "cache_salt"),
        ("Tokenize", pb.TokenizeRequest(text="ab@@"), "offset 2"),
    ],
)
def test_invalid_utf8_is_refused(tiny, method, request_with_marker, cause):
    payload = request_with_marker.SerializeToString().replace(b"@@", b"\xc0\xaf")
    status, message = call_raw(tiny, method, payload)
    assert status == StatusCode.INVALID_ARGUMENT and "UTF-8" in message and cause in message


@pytest.mark.parametrize("name", ["other", "tiny\0", "é" * 5000], ids=["other", "nul", "long"])
def test_unknown_model_is_not_found(tiny, name):
    for call in [
        lambda: tiny.complete(model=name, prompt="a"),
        lambda: tiny.stub.Tokenize(pb.TokenizeRequest(model=name, text="a")),
        lambda: tiny.stub.Detokenize(pb.DetokenizeRequest(model=name, token_ids=[1])),
    ]:
        status, message = failure_of(call)
        assert status == StatusCode.NOT_FOUND and 'ask for "tiny"' in message


def test_text_calls_have_limits(tiny):
    def detokenize(ids):
        return failure_of(lambda: tiny.stub.Detokenize(pb.DetokenizeRequest(token_ids=ids)))

    assert detokenize([TINY_VOCAB]) == (
        StatusCode.INVALID_ARGUMENT,
        "token_ids[0] is 265, but this model's token ids go from 0 to 264",
    )
    status, message = detokenize([1] * (2**20 + 1))
    assert status == StatusCode.OUT_OF_RANGE and "1048576" in message
    status, message = failure_of(lambda: tiny.stub.Tokenize(pb.TokenizeRequest(text="! " * 2**20)))
    assert status == StatusCode.OUT_OF_RANGE and "1048576" in message


def test_malformed_and_oversized_messages_are_refused(tiny):
    assert call_raw(tiny, "Complete", b"\x12\xff")[0] == StatusCode.INVALID_ARGUMENT
    assert call_raw(tiny, "Missing", b"")[0] == StatusCode.UNIMPLEMENTED
    status, _ = failure_of(lambda: tiny.complete(prompt="a" * (17 << 20)))
    assert status == StatusCode.RESOURCE_EXHAUSTED


def test_running_request_is_untouched_by_bad_ones(tiny):
    held = tiny.hold().read_past(0)
    for fields, _ in BAD_FIELDS:
        failure_of(lambda fields=fields: tiny.complete(**{"prompt": "a"} | fields))
    assert answer(held.finish()) == answer(tiny.complete(**long_request()))
