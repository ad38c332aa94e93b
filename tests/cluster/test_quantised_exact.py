"""A checkpoint that is quantised already gives the same bits however its workers divide it."""

import pytest

from tests.cluster.group_cluster import layout_flags
from tests.cluster.harness import MODELS, Server, answer
from tests.cluster.pool_cluster import pool_flags
from tests.cluster.seeded_requests import answers_alone, run_together

SLOWER = [
    ("gptq-act-order", 3, 1),
    ("ct-w4a16-w8a16", 2, 1),
    ("awq-deepseek", 2, 2),
    ("ct-experts-only", 1, 3),
    ("bnb-nf4-nested", 3, 1),
]


@pytest.mark.parametrize(
    ("name", "tp", "ep"),
    [("autogptq-mixtral", 2, 2), *(pytest.param(*c, marks=pytest.mark.full) for c in SLOWER)],
)
def test_groups_and_pools_give_the_bits_of_one_process(shoal, name, tp, ep):
    model = MODELS / "quantised" / name
    expected = answers_alone(shoal, model)
    with Server(shoal, model, *layout_flags(tp, 1), *pool_flags(ep)) as server:
        assert list(map(answer, run_together(server))) == expected
