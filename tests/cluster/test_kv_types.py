"""Quantised KV in a cluster: smaller on the wire and on disk, and never taken for another type."""

from functools import partial
from types import SimpleNamespace

import pytest

from tests.cluster.group_cluster import GroupCluster
from tests.cluster.harness import MODELS, TINY_BLOCK_BYTES, Server, answer
from tests.cluster.kv_cases import (
    PATIENT,
    PROMPT_BLOCKS,
    Case,
    Cases,
    Stream,
    assert_cold,
    assert_hit,
)

Q8_BLOCK_BYTES = TINY_BLOCK_BYTES * 34 // 64
Q4_BLOCK_BYTES = TINY_BLOCK_BYTES * 18 // 64
FILE_HEADER_BYTES = 136


@pytest.fixture
def cluster(shoal, tmp_path):
    with GroupCluster(shoal, tmp_path) as cluster:
        cluster.add_coordinator("--no-rebalance", wait=False)
        for index in range(2):
            cluster.add_worker(*PATIENT, "--kv-disk", tmp_path / f"disk{index}", wait=False)
        for member in cluster.members:
            member.wait_ready()
        yield cluster


def test_a_q8_0_stream_moves_with_its_digest_and_half_the_bytes(cluster, cases):
    cluster.serve_as("--kv-type", "Q8_0", replicas=2)
    assert "q8_0" in cluster.admin("model", "list")
    case = Cases(cluster.coordinator).long()
    assert case.expected != cases.long().expected
    stream = Stream(cluster, case).wait_until_held()
    target = cluster.other_than(stream.worker)
    cluster.begin_move(stream.id, target).result()
    _, second = stream.finish()
    assert second.computed_tokens == 1 and second.peer_blocks >= PROMPT_BLOCKS
    moved_bytes = cluster.cache(target).peers.in_bytes
    assert moved_bytes % Q8_BLOCK_BYTES == 0
    assert Q8_BLOCK_BYTES <= moved_bytes / second.peer_blocks < 0.6 * TINY_BLOCK_BYTES


def test_a_pool_agrees_with_its_replica_on_the_type(shoal):
    def ask(*flags):
        with Server(shoal, MODELS / "mixtral", "--kv-type", "q4_0", *flags) as server:
            reply = server.complete(prompt="a tea tin", max_tokens=4, seed=1, logits_digest=True)
            return reply.fingerprint, answer(reply)

    assert ask("--ep", 2) == ask()


def test_a_disk_serves_its_own_type_alone_in_any_layout(cluster, tmp_path):
    def serve(name, kv_type, **layout):
        """The same prompt and salt each time, with the answer of a run that had no hit."""
        cluster.serve_as("--kv-type", kv_type, name=name, **layout)
        reference = SimpleNamespace(complete=partial(cluster.coordinator.complete, model=name))
        case = Cases(reference).short()
        return Case(case.fields | {"model": name, "cache_salt": "one"}, case.expected)

    coarse = serve("tiny", "q4_0", replicas=2)
    cluster.flush()
    for worker in cluster.workers:
        coarse.run_on(cluster, worker)
        cluster.wait_for_blocks(worker, "disk", PROMPT_BLOCKS)
    sizes = {path.stat().st_size for path in tmp_path.glob("disk*/*/*.kv")}
    assert sizes == {FILE_HEADER_BYTES + Q4_BLOCK_BYTES}

    wide = serve("wide", "bf16", tp=2)
    assert wide.expected != coarse.expected
    assert_cold(wide.run(cluster))

    split = serve("split", "q4_0", tp=2)
    assert split.expected == coarse.expected
    cluster.flush(tier="device")
    assert_hit(split.run(cluster), "disk")
