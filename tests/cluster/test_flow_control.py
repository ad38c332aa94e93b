"""Slow readers, cancellation, deadlines and a full queue."""

import random

from grpc import StatusCode

from tests.cluster.harness import (
    TINY,
    TINY_BLOCK_BYTES,
    Server,
    answer,
    failure_of,
    long_request,
    merge,
)

WINDOW_TOKENS = 256


def test_slow_reader_pauses_only_its_own_request(tiny):
    before = tiny.model().load.generated_tokens
    held = tiny.hold()
    beside = merge(tiny.generate(**long_request()))
    # What fits the transport, one message in flight, and one window.
    ahead = tiny.model().load.generated_tokens - before - len(beside.token_ids)
    assert WINDOW_TOKENS <= ahead <= 4 * WINDOW_TOKENS < len(beside.token_ids)
    assert answer(held.finish()) == answer(beside)


def test_reader_that_never_returns_is_dropped(shoal):
    with Server(shoal, TINY, "--reader-timeout", 1) as server:
        held = server.hold()
        server.wait_for_log(f"id={held.request_id} outcome=ABORTED")
        server.wait_until_idle()
        status, message = failure_of(held.finish)
        assert status == StatusCode.ABORTED and "read nothing for 1 s" in message


def test_cancel_frees_the_blocks(tiny):
    held = tiny.hold().read_past(0)
    assert tiny.model().load.kv_blocks_used > 0
    held.call.cancel()
    tiny.wait_for_log(f"id={held.request_id} outcome=CANCELLED")
    tiny.wait_until_idle()


def test_lost_connection_frees_the_blocks(tiny):
    held = tiny.hold().read_past(0)
    tiny.channels[-1].close()
    tiny.wait_for_log(f"id={held.request_id} outcome=CANCELLED")
    tiny.wait_until_idle()


def test_deadline_frees_the_blocks(tiny):
    held = tiny.hold(timeout_s=2)
    # The client's own timer may fire first, and then the server sees a cancel.
    tiny.wait_for_log(f"id={held.request_id} outcome=(DEADLINE_EXCEEDED|CANCELLED)")
    tiny.wait_until_idle()
    assert failure_of(held.finish)[0] == StatusCode.DEADLINE_EXCEEDED


def test_full_queue_refuses_until_there_is_room(shoal):
    with Server(shoal, TINY, "--max-batch", 1, "--max-queue", 2) as server:
        held = [server.hold() for _ in range(3)]
        status, message = failure_of(lambda: server.complete(prompt="a", max_tokens=1))
        assert status == StatusCode.RESOURCE_EXHAUSTED and "--max-queue" in message
        first = answer(held[0].finish())
        assert len(server.complete(prompt="a", max_tokens=1).token_ids) == 1
        assert [answer(stream.finish()) for stream in held[1:]] == [first, first]
        server.wait_until_idle()


def test_clients_leave_in_every_state_with_a_tiny_pool(shoal):
    with Server(shoal, TINY, "--kv-memory", 64 * TINY_BLOCK_BYTES, "--max-batch", 2) as server:
        context = server.model().max_context
        whole_pool = {"prompt_token_ids": [7] * (context - 1), "seed": 1, "logits_digest": True}

        preempted = server.hold().read_past(64)
        expected = answer(server.complete(**whole_pool))
        assert server.model().load.preemptions > 0
        preempted.call.cancel()
        server.wait_until_idle()

        # Long prompts and few places: these are queued, in prefill or decoding as they leave.
        rng = random.Random(1)
        for _ in range(4):
            prompts = [
                [rng.randrange(256) for _ in range(rng.randrange(1, 1500))] for _ in range(8)
            ]
            calls = [server.generate(prompt_token_ids=ids, ignore_eos=True) for ids in prompts]
            for call in rng.sample(calls, len(calls)):
                for _ in zip(range(rng.randrange(3)), call, strict=False):
                    pass
                call.cancel()
        server.wait_until_idle()
        assert answer(server.complete(cache_salt="cold", **whole_pool)) == expected
