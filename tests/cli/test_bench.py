"""`shoal bench`: its cases, its counts of work, and its refusals."""

import json
import subprocess
from dataclasses import replace

import pytest

from bench.checkpoints import checkpoint_folder
from bench.shapes import HEAD_DIM, SMALL

# Two layers of four 64 x 64 attention matrices and three 64 x 64 MLP matrices.
SHAPE = replace(SMALL.kv_donor(), layers=2, heads=1, kv_heads=1, merges=900, context=1024)
MATRIX = 64 * 64
HEAD = SHAPE.vocab_size * 64
KV_POSITION_BYTES = 2 * HEAD_DIM * 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoint_folder(tmp_path_factory.mktemp("models"), SHAPE, "bf16")


def bench(shoal, *arguments, stdin=""):
    command = [shoal, "bench", "--threads", "1", *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=300)


def rows(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_table_has_a_row_for_each_chosen_case(shoal):
    result = bench(shoal, "--shape", "tiny-llama", "--case", "streams", "--case", "Decode")
    assert result.returncode == 0, result.stderr
    title, _, _, *table = result.stdout.splitlines()
    assert title.startswith("bf16 weights on cpu")
    cells = [line.split() for line in table]
    assert [row[:4] for row in cells] == [["streams", "32", "16", "32"], ["decode", "1", "0", "64"]]
    assert all(0 < float(row[5]) <= float(row[4]) <= float(row[6]) for row in cells)


def test_a_quantised_cache_counts_as_fewer_bytes(shoal, model):
    def decode(*flags):
        (row,) = rows(bench(shoal, model, "--case", "decode", "--json", *flags))
        return row

    usual, small = decode(), decode("--kv-type", "q4_0")
    assert (usual["kv_type"], small["kv_type"]) == ("f16", "q4_0")
    saved = usual["bytes_per_token"] - small["bytes_per_token"]
    assert saved == 2 * KV_POSITION_BYTES * 32.5 * (1 - 4.5 / 16)


def test_work_per_token_is_what_the_shape_implies(shoal, model):
    result = bench(shoal, model, "--quant", "q4_0", "--json", "--repetitions", "2")
    prefill, decode, streams = rows(result)
    assert "left out: the depth case needs a context of 4160 tokens" in result.stderr
    assert (decode["type"], len(decode["tokens_per_s"])) == ("q4_0", 2)

    weights = 14 * MATRIX + HEAD
    weight_bytes = weights * 4.5 / 8
    assert decode["matmul_operations_per_token"] == 2 * weights
    assert decode["attention_operations_per_token"] == 2 * 4 * HEAD_DIM * 32.5
    assert decode["bytes_per_token"] == weight_bytes + 2 * KV_POSITION_BYTES * 32.5
    assert streams["bytes_per_token"] == weight_bytes / 32 + 2 * KV_POSITION_BYTES * 32.5
    # All of the first layer and the second's keys and values; the rest for the last token only.
    assert prefill["matmul_operations_per_token"] == 2 * (9 * MATRIX + (5 * MATRIX + HEAD) / 512)
    assert prefill["attention_operations_per_token"] == 4 * HEAD_DIM * (256.5 + 1)


def test_a_mixture_counts_only_the_experts_that_a_step_takes(shoal):
    flags = ["--shape", "tiny-moe", "--json", "--repetitions", "1"]
    decode, streams = rows(bench(shoal, *flags, "--case", "decode", "--case", "streams"))
    # Two layers, each with 2 of 7 experts of 72 x 40, which are stored as 96 x 64.
    always = 2 * (2 * 64 + 2 * 32 + 7) * 40 + 290 * 40
    assert decode["matmul_operations_per_token"] == 2 * (always + 2 * 2 * 3 * 72 * 40)
    kv_bytes = 2 * 2 * (16 + 32) * 2 * 32.5  # Values too are padded.
    more = 32 * (streams["bytes_per_token"] - kv_bytes) - (decode["bytes_per_token"] - kv_bytes)
    assert more == pytest.approx(2 * (7 - 2) * 3 * 96 * 64 * 2, rel=1e-3)


def test_paced_answers_each_line(shoal, model):
    result = bench(shoal, model, "--paced", "--json", stdin="decode 0\r\n\ndecode 2\nSTREAMS 1")
    answers = [(row["case"], len(row["tokens_per_s"])) for row in rows(result)]
    assert answers == [("decode", 0), ("decode", 2), ("streams", 1)]


@pytest.mark.parametrize("line", ["decode", "decode -1", "decode 1001", "decode 1x", "fly 1"])
def test_paced_refuses_a_bad_line(shoal, line):
    result = bench(shoal, "--shape", "tiny-llama", "--paced", "--json", stdin=line)
    assert (result.returncode, result.stdout) == (1, "")
    assert "then 0 to 1000 repetitions" in result.stderr


def test_a_chosen_case_that_exceeds_the_context_fails(shoal, model):
    result = bench(shoal, model, "--case", "depth")
    assert result.returncode == 1
    assert "needs a context of 4160 tokens, and this model has 1024" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either MODEL or --shape"),
        (["folder", "--shape", "tiny-llama"], "either MODEL or --shape"),
        (["--shape", "huge"], "smollm2-135m"),
        (["--shape", "tiny-llama", "--case", "fly"], "prefill, decode, depth or streams"),
        (["--shape", "tiny-llama", "--repetitions", "0"], "--repetitions"),
        (["--shape", "tiny-llama", "--paced"], "--paced needs --json"),
    ],
)
def test_bad_usage_is_explained(shoal, arguments, message):
    result = bench(shoal, *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_gpu_decodes_the_tokens_that_it_samples(shoal_sim):
    flags = ["--device", "cuda:0", "--case", "decode", "--repetitions", "1", "--json"]
    (decode,) = rows(bench(shoal_sim, "--shape", "tiny-llama", *flags))
    assert decode["backend"].startswith("cuda:0") and decode["tokens_per_s"][0] > 0
