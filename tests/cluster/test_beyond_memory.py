"""A model that is larger than the memory of the process is paged, and answers as it always does."""

import re
from pathlib import Path

import pytest

from bench.checkpoints import checkpoint_folder
from bench.programs import drop_from_page_cache
from bench.shapes import SMALL
from tests.cluster.cluster import Cluster, admin_pb, admin_services
from tests.cluster.harness import (
    MODELS,
    TIMEOUT_S,
    TINY,
    Server,
    answer,
    wait_until,
)
from tests.cluster.memory_limit import memory_limit
from tests.cluster.pool_cluster import wait_for_pool

PROBE = {"prompt": "a tea tin", "max_tokens": 4, "ignore_eos": True, "logits_digest": True}
DEFAULT_KV = {"SHOAL_KV_MEMORY": ""}
LARGE_BYTES = SMALL.packed_bytes("bf16")
LIMIT_BYTES = LARGE_BYTES // 2


def paged(status):
    return [replica["paged"] for worker in status["workers"] for replica in worker["replicas"]]


def test_a_cluster_pages_a_model_until_a_worker_can_hold_it(shoal, tmp_path):
    with Cluster(shoal, tmp_path) as cluster:
        small = cluster.add_worker("--memory", "78K", env=DEFAULT_KV)
        cluster.add_coordinator()
        added = cluster.run("model", "add", TINY, "--name", "tiny", "--max-context", 32)
        assert added.returncode == 0 and "paged from disk" in added.stdout + added.stderr
        small.wait_for_log("warn .* each step will read them from disk")
        assert paged(cluster.status()) == [True]
        assert "tiny on worker-0 is paged" in cluster.admin("status")
        expected = answer(cluster.coordinator.complete(seed=1, **PROBE))

        cluster.add_worker()
        cluster.wait_for_status(lambda status: paged(status) == [False])
        cluster.wait_for_replicas(1)
        assert answer(cluster.coordinator.complete(seed=1, **PROBE)) == expected


@pytest.mark.parametrize(("memory", "expected"), [("128K", True), ("1G", False)])
def test_serve_marks_the_hosts_of_experts_that_do_not_fit(shoal, memory, expected):
    flags = ["--ep", 2, "--memory", memory, "--max-context", 32]
    with Server(shoal, MODELS / "mixtral", *flags, env=DEFAULT_KV) as server:
        assert len(server.complete(**PROBE).token_ids) == PROBE["max_tokens"]
        pool = wait_for_pool(server, lambda pool: len(pool.hosts) == 2)

        def marks():
            status = admin_services.AdminStub(server.channel).Status(
                admin_pb.StatusRequest(), timeout=TIMEOUT_S
            )
            parts = [each for worker in status.workers for each in worker.replicas]
            return [each.paged for each in parts if each.hosts_experts]

        wait_until(lambda: marks() == [expected] * len(pool.hosts))
        assert bool(re.search(r"from disk, .* get [1-9]\d* ms longer", server.log)) == expected


@pytest.fixture(scope="module")
def large(shoal, tmp_path_factory):
    """The model's folder, and its answer with no limit."""
    folder = checkpoint_folder(tmp_path_factory.mktemp("large"), SMALL, "bf16")
    with Server(shoal, folder) as server:
        return folder, answer(server.complete(seed=1, **PROBE))


def read_bytes(pids):
    """What they have fetched from storage."""
    counters = (Path(f"/proc/{pid}/io").read_text().split() for pid in pids)
    return sum(int(words[words.index("read_bytes:") + 1]) for words in counters)


def expect_paged_answer(coordinator, pids, expected):
    """At most half of the weights can have stayed from one step to the next."""
    before = read_bytes(pids)
    assert answer(coordinator.complete(seed=1, **PROBE)) == expected
    assert read_bytes(pids) - before >= PROBE["max_tokens"] * (LARGE_BYTES - LIMIT_BYTES)


@pytest.mark.full
@pytest.mark.parametrize("layout", [[], ["--tp", 2]], ids=["one worker", "tp 2"])
def test_serve_packs_and_runs_a_model_of_twice_its_memory(shoal, large, tmp_path, layout):
    folder, expected = large
    drop_from_page_cache(folder.iterdir())  # Or its pages would stay charged to the test.
    with memory_limit(LIMIT_BYTES, tmp_path) as prefix:
        for first_start in (True, False):
            flags = ["--cache-dir", tmp_path, *layout]
            with Server(shoal, folder, *flags, env=DEFAULT_KV, prefix=prefix) as server:
                assert ("building a pack" in server.log) == first_start
                assert "each step will read them from disk" in server.log
                expect_paged_answer(server, [server.process.pid, *server.children()], expected)


@pytest.mark.full
def test_a_worker_packs_and_runs_a_model_of_twice_its_memory(shoal, large, tmp_path):
    folder, expected = large
    with memory_limit(LIMIT_BYTES, tmp_path) as prefix, Cluster(shoal, tmp_path) as cluster:
        worker = cluster.add_worker("--cache-dir", tmp_path, env=DEFAULT_KV, prefix=prefix)
        cluster.add_coordinator()
        drop_from_page_cache(folder.iterdir())
        cluster.add_model(folder)
        assert paged(cluster.status()) == [True]
        expect_paged_answer(cluster.coordinator, [worker.process.pid], expected)
