"""The comparison's arithmetic: pairing, verdicts and saved results."""

import pytest

from bench.pairs import MAX_ROUNDS, interleave
from bench.programs import BenchError
from bench.report import MISSED, Ceilings, markdown, serving_row, speed_verdict
from bench.results import Limits, Results, Serving, Speed, Work
from bench.shapes import LARGE, SMALL

MIB = 1 << 20
CEILINGS = Ceilings(read=[900, 1000, 5000], fp32=[50, 100], int8=[300, 400])


def speed(ratio, bytes_per_token=1.0):
    return Speed("a", "native", Work(bytes_per_token, 2, 0.25), [100.0], [100.0 / ratio])


@pytest.mark.parametrize(
    ("shape", "weight_type", "case", "target"),
    [
        (SMALL, "q4_0", "prefill", 2),
        (LARGE, "q8_0", "streams", 3),
        (LARGE, "q4_0", "depth", 2),
        (SMALL, "q8_0", "decode", 1.5),
        (LARGE, "q8_0", "decode", 1.15),
        (SMALL, "f16", "streams", 1),
        (LARGE, "bf16", "prefill", 1),
    ],
)
def test_verdict_turns_at_the_target(shape, weight_type, case, target):
    assert speed_verdict(shape.name, weight_type, case, speed(target * 1.01), CEILINGS) == "met"
    assert speed_verdict(shape.name, weight_type, case, speed(target * 0.99), CEILINGS) == MISSED


@pytest.mark.parametrize(
    ("case", "bytes_per_token", "verdict"),
    [("depth", 9.1, "met by bandwidth"), ("depth", 8.9, MISSED), ("prefill", 9.1, MISSED)],
)
def test_only_decoding_is_met_by_median_bandwidth(case, bytes_per_token, verdict):
    assert speed_verdict(SMALL.name, "q4_0", case, speed(1, bytes_per_token), CEILINGS) == verdict


def test_share_of_peak_counts_attention_at_the_float_rate():
    assert CEILINGS.arithmetic_share(speed(1), "q8_0") == pytest.approx(0.5 + 0.25)
    assert CEILINGS.arithmetic_share(speed(1), "f16") == pytest.approx(2 + 0.25)


def test_ratio_is_the_median_of_pairs_not_of_each_engine():
    assert Speed("a", "", Work(1, 1, 1), [2, 20, 30], [1, 10, 3]).median_ratio() == 2


@pytest.mark.parametrize(
    ("cold_mib", "loaded_mib", "verdict"), [(173, 173, "met"), (175, 9, MISSED), (9, 175, MISSED)]
)
def test_both_memory_peaks_must_be_within_the_bound(cold_mib, loaded_mib, verdict):
    row = serving_row(
        Serving("a", 90 * MIB, 10 * MIB, 5, cold_mib * MIB, [0.2, 1.1, 1.2], loaded_mib * MIB)
    )
    assert row[4:] == ["174", verdict, "5.00", "1.10", MISSED]


@pytest.mark.parametrize(("budget_s", "rounds"), [(0, 2), (1e9, MAX_ROUNDS)])
def test_rounds_put_the_peer_between_two_runs_of_shoal(budget_s, rounds):
    turns = iter(range(1000))
    shoal, peer = interleave(lambda: next(turns), lambda: [next(turns), next(turns)], 2, budget_s)
    assert (shoal[:4], peer[:4]) == ([0, 3, 4, 7], [1, 2, 5, 6])
    assert len(shoal) == len(peer) == 2 * rounds


def test_saved_results_read_back_and_admit_to_mixing_builds(tmp_path):
    results = Results({"cpu": "CPU", "threads": 2, "builds": {"native": "1"}})
    results.limits[f"{SMALL.name} q4_0"] = Limits("sdot", 1, 0, [1000], [100], [400])
    results.speeds[f"{SMALL.name} q4_0 decode"] = speed(2)
    row = "| q4_0 | decode | 100 | 50.0 | 2.00 (2.00 to 2.00; 1) | 1.5 | met | 10% | 75% | native |"
    assert markdown(results).endswith(row)
    results.serving[f"{SMALL.name} q4_0"] = Serving("b", 1, 1, 1, 1, [1], 1)
    results.save(tmp_path / "results.json")
    assert Results.load(tmp_path / "results.json") == results
    assert "2 different builds" in markdown(results)


def test_results_of_another_version_are_refused(tmp_path):
    (tmp_path / "results.json").write_text('{"version": 0}')
    with pytest.raises(BenchError, match="version 0, not 1"):
        Results.load(tmp_path / "results.json")


@pytest.mark.parametrize(("shape", "parameters"), [(SMALL, 134_515_008), (LARGE, 1_235_814_400)])
def test_shapes_have_the_published_parameter_counts(shape, parameters):
    norm_parameters = (2 * shape.layers + 1) * shape.hidden_size
    assert shape.packed_bytes("bf16") == 2 * parameters + 2 * norm_parameters
