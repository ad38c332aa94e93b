"""A request's tokens and digest do not depend on where a mixture's experts are, or on how tokens
reach them."""

import functools
import itertools
import re

import pytest

from tests.cluster.group_cluster import layout_flags, model_status
from tests.cluster.harness import MODELS, Server, answer, serve_failure
from tests.cluster.pool_cluster import MIXTURES, placement, pool_flags, pools_of, wait_for_pool
from tests.cluster.seeded_requests import answers_alone, run_together

LAYOUTS = {"whole": (1, 1), "tp2": (2, 1), "pp2": (1, 2), "tp2xpp2": (2, 2)}
QUANTS = ["f16", "q4_0", "q8_0"]
DEFAULT = [
    ("mixtral", 1, "direct", "tp2xpp2", "q8_0"),
    ("qwen3-moe", 3, "relay", "pp2", "q4_0"),
    ("granite-moe", 2, "direct", "whole", "f16"),
]


def matrix():
    """Each architecture gets every pool, and each pool every layout."""
    yield from DEFAULT
    pools = [(1, "direct"), *itertools.product([2, 3, 4], ["direct", "relay"])]
    for (i, name), (k, pool) in itertools.product(enumerate(MIXTURES), enumerate(pools)):
        case = (name, *pool, list(LAYOUTS)[(i + k) % 4], QUANTS[(i + k) % 3])
        if case not in DEFAULT:
            yield pytest.param(*case, marks=pytest.mark.full)


@pytest.fixture(scope="module")
def alone(shoal):
    """alone(name, quant) is what one process answers."""
    return functools.cache(
        lambda name, quant: answers_alone(shoal, MODELS / name, "--quant", quant)
    )


def assert_exact(server, expected):
    """All at once, and then again from the prefix caches."""
    for _ in range(2):
        assert list(map(answer, run_together(server))) == expected


@pytest.mark.parametrize(("name", "ep", "dispatch", "layout", "quant"), list(matrix()))
def test_every_pool_gives_the_same_bits(shoal, alone, name, ep, dispatch, layout, quant):
    tp, pp = LAYOUTS[layout]
    flags = ["--quant", quant, *layout_flags(tp, pp), *pool_flags(ep, dispatch=dispatch)]
    with Server(shoal, MODELS / name, *flags) as server:
        assert_exact(server, alone(name, quant))
        if ep == 1:
            assert not pools_of(server)
        else:
            pool = wait_for_pool(server, lambda pool: all(host.load > 0 for host in pool.hosts))
            assert (len(pool.hosts), pool.expert_dispatch) == (ep, dispatch)
            links = set(re.findall(r"linked to an expert host .* transport=(\w+)", server.log))
            assert links == {"shm" if dispatch == "direct" else "relay"}


def test_serve_gives_each_of_four_workers_under_30_percent_of_the_experts(shoal, alone):
    with Server(
        shoal, MODELS / "deepseek-v3", "--name", "tiny", "--quant", "q4_0", "--ep", 4
    ) as server:
        (pool,) = pools_of(server)
        assert len(server.children()) == model_status(server).ready_replicas == 4
        assert [host.state for host in pool.hosts] == [pool.hosts[0].SERVING] * 4
        assert [len(workers) for workers in placement(pool).values()] == [1] * 32
        pool = wait_for_pool(server, lambda pool: all(host.weight_bytes for host in pool.hosts))
        held = [host.weight_bytes for host in pool.hosts]
        assert sum(held) == 32 * pool.expert_bytes and max(held) < 0.3 * sum(held)
        assert all(host.slots < 0.3 * 32 for host in pool.hosts)
        assert list(map(answer, run_together(server))) == alone("deepseek-v3", "q4_0")


def test_an_fp8_checkpoint_gives_the_same_bits_through_the_relay_of_serve(shoal):
    model = MODELS / "deepseek-v3-fp8"
    with Server(shoal, model, "--tp", 2, *pool_flags(3, 2, "relay")) as server:
        assert len(server.children()) == 3
        pool = wait_for_pool(server, lambda pool: all(host.weight_bytes for host in pool.hosts))
        assert all(len(workers) == 2 for workers in placement(pool).values())
        assert all(host.weight_bytes == host.experts * pool.expert_bytes for host in pool.hosts)
        assert_exact(server, answers_alone(shoal, model))


def test_experts_whose_sizes_differ_by_layer_give_the_same_bits(shoal):
    model = MODELS / "gguf" / "mixtral" / "model.gguf"
    with Server(shoal, model, *pool_flags(2)) as server:
        pool = wait_for_pool(server, lambda pool: all(host.weight_bytes for host in pool.hosts))
        assert sum(host.weight_bytes for host in pool.hosts) == 8 * pool.expert_bytes
        assert list(map(answer, run_together(server))) == answers_alone(shoal, model)


@pytest.mark.parametrize(
    ("name", "flags", "status", "cause"),
    [
        ("mixtral", ["--ep", "3", "--workers", "2"], 2, "make it --workers 3"),
        ("mixtral", ["--ep", "300"], 2, "serve has at most 256 workers"),
        ("llama3", ["--ep", "2", "--threads", "1"], 1, "is a dense model"),
    ],
)
def test_serve_refuses_a_pool_that_cannot_be(shoal, name, flags, status, cause):
    actual, log = serve_failure(shoal, MODELS / name, *flags)
    assert actual == status and cause in log, log
