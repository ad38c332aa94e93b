"""Workers that each round their own share by a recipe answer as one process does."""

import pytest

from tests.cli.quantize.tools import Tools
from tests.cluster.harness import Server, answer
from tests.cluster.seeded_requests import answers_alone, run_together

FULL = pytest.mark.full


@pytest.mark.parametrize(
    ("name", "recipe", "flags"),
    [
        ("granite-moe", "q3_k_m", ["--ep", 2]),
        ("llama", "q4_k_m", ["--tp", 3]),
        pytest.param("gpt2", "q2_k", ["--tp", 2, "--pp", 2], marks=FULL),
        pytest.param("deepseek-v3", "q5_k_m", ["--tp", 2], marks=FULL),
        pytest.param("granite-moe", "q6_k", ["--tp", 3], marks=FULL),
    ],
)
def test_shares_give_the_bits_of_the_whole(shoal, tmp_path, name, recipe, flags):
    model = Tools(shoal, tmp_path).wide(name)
    expected = answers_alone(shoal, model, "--quant", recipe)
    with Server(shoal, model, "--quant", recipe.upper(), *flags) as server:
        assert list(map(answer, run_together(server))) == expected
