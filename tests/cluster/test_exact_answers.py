"""A request's tokens and digest do not depend on how or beside what it was computed."""

import random

import pytest

from tests.cluster.harness import (
    MODELS,
    TINY,
    TINY_BLOCK_BYTES,
    Server,
    answer,
    long_request,
    merge,
)

ISAS = ["scalar", "avx2", "avx512", "neon"]


def seeded_requests(seed):
    rng = random.Random(seed)
    shared = [rng.randrange(256) for _ in range(70)]
    return [
        {
            "prompt_token_ids": shared[: rng.choice([0, 33, 70])]
            + [rng.randrange(256) for _ in range(rng.randrange(1, 130))],
            "max_tokens": rng.randrange(1, 70),
            "temperature": rng.choice([0, 0.8, 1.5]),
            "top_p": rng.choice([0.8, 1]),
            "frequency_penalty": rng.choice([0, 0.5]),
            "seed": rng.getrandbits(64),
            "ignore_eos": True,
            "top_logprobs": 2,
            "logits_digest": True,
        }
        for _ in range(12)
    ]


REQUESTS = seeded_requests(2)


def run_together(server):
    calls = [server.generate(**fields) for fields in REQUESTS]
    return [merge(call) for call in calls]


@pytest.fixture(scope="module", params=[("mistral", "q4_0"), ("gpt2", "q8_0"), ("qwen3", "bf16")])
def model(request):
    name, quant = request.param
    return [MODELS / name, "--quant", quant]


@pytest.fixture(scope="module")
def alone(shoal, model):
    """Each request by itself, with nothing cached."""
    with Server(shoal, *model) as server:
        responses = [
            server.complete(cache_salt=str(index), **fields)
            for index, fields in enumerate(REQUESTS)
        ]
    assert len({response.logits_digest for response in responses}) == len(REQUESTS)
    return [answer(response) for response in responses]


@pytest.mark.parametrize("flags", [["--threads", 1], ["--threads", 3, "--max-batch", 5]], ids=str)
def test_batches_threads_and_a_warm_cache_change_nothing(shoal, model, alone, flags):
    with Server(shoal, *model, *flags) as server:
        assert [answer(response) for response in run_together(server)] == alone
        warm = run_together(server)
        assert [answer(response) for response in warm] == alone
        for response in warm:
            assert response.usage.cached_tokens == (response.usage.prompt_tokens - 1) // 32 * 32


@pytest.mark.parametrize("isa", ISAS)
def test_every_isa_gives_the_same_bits(shoal, model, alone, isa):
    try:
        server = Server(shoal, *model, "--isa", isa)
    except AssertionError as ended:
        if "this CPU lacks" not in str(ended):
            raise
        pytest.skip(f"this CPU has no {isa}")
    with server:
        assert [answer(response) for response in run_together(server)] == alone


def test_sampled_request_preempted_twice_is_unchanged(shoal, tiny):
    with Server(shoal, TINY, "--kv-memory", 64 * TINY_BLOCK_BYTES) as server:
        context = server.model().max_context
        held = server.hold(max_tokens=2000)
        for count, position in enumerate([0, 1000], start=1):
            held.read_past(position)
            server.complete(prompt_token_ids=[count] * (context - 1))
            assert server.model().load.preemptions >= count
        assert answer(held.finish()) == answer(tiny.complete(**long_request(max_tokens=2000)))
        server.wait_until_idle()
