"""Slow readers, cancellation, deadlines and a full queue."""

import random
import uuid

from grpc import StatusCode

from tests.cluster.harness import (
    TIMEOUT_S,
    TINY,
    TINY_BLOCK_BYTES,
    TINY_CONTEXT,
    HeldStream,
    Server,
    answer,
    failure_of,
    long_request,
    merge,
    pb,
    wait_until,
)

WINDOW_TOKENS = 256
LONG_PROMPT_BLOCKS = TINY_CONTEXT // 32 - 1


def start_long_prompt(server):
    """A stream whose prompt fills the context, and is in no cache."""
    fields = {"prompt_token_ids": [7] * (TINY_CONTEXT - 1), "cache_salt": uuid.uuid4().hex}
    return HeldStream(server.generate(**fields))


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


def test_long_prompts_do_not_hold_up_a_short_request(shoal):
    with Server(shoal, TINY, "--isa", "scalar") as server:
        long_ones = [start_long_prompt(server) for _ in range(50)]
        assert len(server.complete(prompt="a", max_tokens=8, ignore_eos=True).token_ids) == 8
        for stream in reversed(long_ones):
            stream.call.cancel()
        server.wait_for_log(
            f"id={long_ones[-1].request_id} outcome=CANCELLED .* generated_tokens=0 "
        )
        server.wait_until_idle()


def test_client_leaves_while_queued(shoal):
    with Server(shoal, TINY, "--max-batch", 1) as server:
        # Far more work than the test lasts; a held stream would give up its place.
        request = pb.GenerateRequest(prompt="a", ignore_eos=True)
        ahead = [server.stub.Complete.future(request, timeout=TIMEOUT_S) for _ in range(200)]
        wait_until(lambda: server.model().load.waiting_requests > 100)
        queued = HeldStream(server.generate(prompt_token_ids=[7] * 100))
        queued.call.cancel()
        server.wait_for_log(f"id={queued.request_id} outcome=CANCELLED .* generated_tokens=0 ")
        for call in ahead:
            call.cancel()
        server.wait_until_idle()
        assert server.complete(prompt_token_ids=[7] * 100, max_tokens=1).usage.cached_tokens == 0


def test_client_leaves_in_prefill(shoal):
    with Server(shoal, TINY, "--isa", "scalar") as server:

        def leave_midway():
            """False if the prompt was done before the cancel came."""
            before = server.model().load
            stream = start_long_prompt(server)
            wait_until(lambda: server.model().load != before)
            stream.call.cancel()
            server.wait_for_log(f"id={stream.request_id} ")
            server.wait_until_idle()
            after = server.model().load
            return (
                after.generated_tokens == before.generated_tokens
                and 0 < after.kv_blocks_cached - before.kv_blocks_cached < LONG_PROMPT_BLOCKS
            )

        wait_until(leave_midway)


def test_clients_leave_preempted_or_at_random_with_a_tiny_pool(shoal):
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
