"""A client resumes a stream from what it has carried."""

import json
import shutil
from functools import partial

import pytest
from grpc import StatusCode

from tests.cluster.harness import (
    TIMEOUT_S,
    TINY,
    TINY_END_TOKEN,
    TINY_VOCAB,
    Server,
    answer,
    failure_of,
    long_request,
    merge,
    pb,
)

FIELDS = {
    "prompt": "resume me",
    "max_tokens": 24,
    "temperature": 1.5,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
    "logit_bias": {7: 1.5},
    "top_logprobs": 2,
    "logits_digest": True,
    "ignore_eos": True,
    "seed": 3,
}


def stream(server, request):
    return list(server.stub.Generate(request, timeout=TIMEOUT_S))


def resumption(heading, had):
    request = pb.GenerateRequest()
    request.CopyFrom(heading.resume_request)
    request.resume.token_ids.extend(had.token_ids)
    request.resume.text_bytes = len(had.text.encode())
    request.resume.logits_digest = had.logits_digest
    return request


def cut_points(server, fields):
    """For each number of tokens: what a client could have had by then, as one message.

    A stream's own messages hold several tokens, so these come from shorter runs. Their text is cut
    to what the whole has too, as if the rest had been held back."""
    whole = server.complete(**fields)
    yield pb.GenerateResponse()
    for count in range(1, len(whole.token_ids) + 1):
        had = server.complete(**{**fields, "max_tokens": count})
        had.ClearField("finish_reason")
        if count < len(whole.token_ids):
            had.text = had.text.rstrip("\ufffd")[:-2]
        assert whole.text.startswith(had.text)
        yield had


def ending_at_a_stop_string(server):
    text = server.complete(**FIELDS).text
    return {**FIELDS, "stop": [text[len(text) // 2 :][:3]]}


def ending_at_a_stop_token(server):
    return {**FIELDS, "stop_token_ids": [server.complete(**FIELDS).token_ids[12]]}


@pytest.mark.parametrize(
    ("make_fields", "reason"),
    [
        (lambda _: FIELDS, pb.FINISH_REASON_LENGTH),
        (ending_at_a_stop_string, pb.FINISH_REASON_STOP),
        (ending_at_a_stop_token, pb.FINISH_REASON_STOP),
    ],
    ids=["length", "stop_string", "stop_token"],
)
def test_every_cut_point_gives_exactly_the_rest(tiny, make_fields, reason):
    fields = make_fields(tiny)
    messages = list(tiny.generate(resumable=True, **fields))
    whole = merge(messages)
    assert whole.finish_reason == reason and len(whole.token_ids) > 3
    for had in cut_points(tiny, fields):
        heading, *rest = stream(tiny, resumption(messages[0], had))
        assert heading.request_id == whole.request_id
        assert answer(merge([had, *rest])) == answer(whole)


def test_resume_request_has_the_prompt_as_ids_and_every_default(tiny):
    fields = {"prompt": "hello", "priority": 3, "cache_salt": "s", "stop": ["x"]}
    call = tiny.generate(resumable=True, stop_token_ids=[9], **fields)
    heading = next(call)
    call.cancel()
    request = heading.resume_request
    ids = tiny.stub.Tokenize(pb.TokenizeRequest(text="hello")).token_ids
    assert (request.prompt, request.prompt_token_ids) == ("", ids)
    assert (request.model, request.seed, request.priority) == ("tiny", heading.seed, 3)
    assert (request.stop, request.cache_salt) == (["x"], "s")
    assert (request.stop_token_ids, request.ignore_eos) == ([9, TINY_END_TOKEN], True)
    assert request.max_tokens == tiny.model().max_context - len(ids)
    for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty"):
        assert request.HasField(name)
    assert request.resume == pb.Resume(
        request_id=heading.request_id,
        fingerprint=heading.fingerprint,
        numerics_class=heading.numerics_class,
        max_total_tokens=tiny.model().max_context,
    )
    assert not merge(tiny.generate(prompt="a", max_tokens=1)).HasField("resume_request")


@pytest.mark.parametrize(
    "prompt", ["short", "long enough for a thread " * 100], ids=["short", "long"]
)
def test_original_request_resumes_too_and_through_complete(tiny, prompt):
    fields = {**FIELDS, "prompt": prompt}
    whole = tiny.complete(**fields)
    had = tiny.complete(**{**fields, "max_tokens": 10})
    resume = pb.Resume(
        request_id=had.request_id,
        fingerprint=had.fingerprint,
        numerics_class=had.numerics_class,
        max_total_tokens=whole.max_total_tokens,
        token_ids=had.token_ids,
        logits_digest=had.logits_digest,
    )
    rest = tiny.complete(resume=resume, **fields)
    assert (rest.position, rest.token_ids) == (10, whole.token_ids[10:])
    assert (rest.text, rest.logits_digest) == (whole.text, whole.logits_digest)


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"fingerprint": "0" * 64}, StatusCode.FAILED_PRECONDITION, "no longer served"),
        ({"fingerprint": ""}, StatusCode.INVALID_ARGUMENT, "resume.fingerprint"),
        ({"request_id": "mine"}, StatusCode.INVALID_ARGUMENT, "resume.request_id"),
        ({"numerics_class": ""}, StatusCode.INVALID_ARGUMENT, "resume.numerics_class"),
        ({"token_ids": [TINY_VOCAB]}, StatusCode.INVALID_ARGUMENT, "resume.token_ids[0]"),
        ({"token_ids": [7] * 25}, StatusCode.INVALID_ARGUMENT, "reaches max_tokens"),
        ({"token_ids": [7] * 100000}, StatusCode.INVALID_ARGUMENT, "more than resume.max_total"),
        ({"max_total_tokens": 0}, StatusCode.INVALID_ARGUMENT, "resume.max_total_tokens"),
        ({"max_total_tokens": 4097}, StatusCode.INVALID_ARGUMENT, "resume.max_total_tokens"),
        ({"text_bytes": 2**63}, StatusCode.INVALID_ARGUMENT, "resume.text_bytes"),
        ({"logits_digest": "xyz"}, StatusCode.INVALID_ARGUMENT, "resume.logits_digest"),
    ],
)
def test_bad_resume_data_is_named(tiny, change, status, cause):
    heading, *_ = tiny.generate(resumable=True, **FIELDS)
    request = resumption(heading, tiny.complete(**{**FIELDS, "max_tokens": 1}))
    for name in change:
        request.resume.ClearField(name)
    request.resume.MergeFrom(pb.Resume(**change))
    code, message = failure_of(lambda: stream(tiny, request))
    assert code == status and cause in message


def test_stream_of_a_killed_server_finishes_on_another(shoal, tiny):
    with Server(shoal, TINY, "--name", "tiny") as doomed:
        held = doomed.hold(resumable=True).read_past(100)
        doomed.process.kill()
        doomed.wait_for_exit()
        assert failure_of(held.finish)[0] == StatusCode.UNAVAILABLE
    had = merge(held.messages)
    _, *rest = stream(tiny, resumption(held.messages[0], had))
    assert answer(merge([had, *rest])) == answer(tiny.complete(**long_request()))


def test_stream_resumes_only_with_its_own_kv_type(shoal, tiny):
    fine = merge(tiny.generate(resumable=True, **FIELDS))
    with Server(shoal, TINY, "--name", "tiny", "--kv-type", "q4_0") as other:
        coarse = merge(other.generate(resumable=True, **FIELDS))
        assert answer(coarse) != answer(fine)
        assert answer(merge(stream(other, coarse.resume_request))) == answer(coarse)
        for server, foreign in ((other, fine), (tiny, coarse)):
            code, message = failure_of(partial(stream, server, foreign.resume_request))
            assert code == StatusCode.FAILED_PRECONDITION and "no longer served" in message


def test_another_context_never_moves_the_end_of_a_resumed_stream(shoal, tiny):
    fields = {**FIELDS, "max_tokens": 100}
    with Server(shoal, TINY, "--name", "tiny", "--max-context", 64, "--replica-wait", 1) as small:
        short = merge(small.generate(resumable=True, **fields))
        rest = tiny.complete(resume=short.resume_request.resume, **fields)
        assert short.max_total_tokens == 64 and answer(rest) == answer(short)

        whole = merge(tiny.generate(resumable=True, **fields))
        for count in (10, len(short.token_ids), 90):
            had = tiny.complete(**{**fields, "max_tokens": count})
            had.text = ""
            status, message = failure_of(lambda had=had: stream(small, resumption(whole, had)))
            assert status == StatusCode.UNAVAILABLE and "none has a context above" in message


def test_stream_keeps_its_end_tokens_though_the_fingerprint_does_not(shoal, tiny, tmp_path):
    fields = {**FIELDS, "ignore_eos": False, "stop_token_ids": [TINY_END_TOKEN] * 128}
    whole = merge(tiny.generate(resumable=True, **fields))
    edited = shutil.copytree(TINY, tmp_path / "edited")
    (edited / "generation_config.json").write_text(json.dumps({"eos_token_id": whole.token_ids[1]}))
    with Server(shoal, edited, "--name", "tiny") as other:
        assert len(other.complete(**fields).token_ids) < len(whole.token_ids)
        assert answer(merge(stream(other, whole.resume_request))) == answer(whole)


@pytest.mark.parametrize("allowed", [False, True])
def test_stream_changes_numerics_class_only_if_allowed_and_then_says_so(shoal, allowed):
    flags = ["--allow-class-change"] if allowed else []
    with Server(shoal, TINY, "--replica-wait", 1, *flags) as server:
        heading, *plain = server.generate(resumable=True, **FIELDS)
        assert not any(message.numerics_class_changed for message in (heading, *plain))
        request = resumption(heading, pb.GenerateResponse())
        request.resume.numerics_class = "elsewhere-1"
        if allowed:
            last = stream(server, request)[-1]
            assert last.numerics_class_changed and last.numerics_class == heading.numerics_class
        else:
            status, message = failure_of(lambda: stream(server, request))
            assert status == StatusCode.UNAVAILABLE and "--allow-class-change" in message
