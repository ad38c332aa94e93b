"""The generated checkpoints are real ones, on which the comparison can drive shoal."""

from dataclasses import replace

import pytest

from bench.cases import CASES
from bench.checkpoints import checkpoint_folder, tokenizer
from bench.pairs import paced_shoal
from bench.programs import BenchError
from bench.serving import WARM_STARTS, measure_serving
from bench.shapes import SHAPES, SMALL

TINY = replace(SMALL.kv_donor(), layers=1, heads=1, kv_heads=1, merges=900)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_tokenizer_has_the_real_counts_and_only_valid_merges(shape):
    content = tokenizer(shape)
    vocabulary, merges = content["model"]["vocab"], content["model"]["merges"]
    assert len(vocabulary) + len(content["added_tokens"]) == shape.vocab_size
    assert len(set(merges)) == shape.merges
    pairs = [merge.split(" ") for merge in merges]
    assert all({left, right, left + right} <= vocabulary.keys() for left, right in pairs)


@pytest.mark.parametrize("weight_type", ["f16", "bf16"])
def test_shoal_runs_the_cases_that_the_comparison_defines(shoal, tmp_path, weight_type):
    folder = checkpoint_folder(tmp_path, TINY, weight_type)
    with paced_shoal([shoal, "bench", folder, "--threads", "1"]) as paced:
        for case in CASES.values():
            assert paced.prepare(case).bytes_per_token > 0
            assert paced.measure(case) > 0


def test_a_shoal_that_fails_is_reported(shoal, tmp_path):
    with paced_shoal([shoal, "bench", tmp_path]) as paced, pytest.raises(BenchError, match="early"):
        paced.prepare(CASES["decode"])


def test_a_server_is_started_loaded_and_measured(shoal, tmp_path):
    folder = checkpoint_folder(tmp_path, TINY, "q4_0")
    arguments = [folder, "--quant", "q4_0", "--threads", "1"]
    serving = measure_serving(shoal, "", arguments, TINY, "q4_0", tmp_path)
    assert len(serving.warm_starts_s) == WARM_STARTS
    assert serving.loaded_peak_bytes > serving.packed_bytes + serving.kv_bytes
    assert list(tmp_path.iterdir()) == [folder]
