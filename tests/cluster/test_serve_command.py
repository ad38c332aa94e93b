"""How `shoal serve` starts, fails to start and stops."""

import fcntl
import json
import shutil
import signal
import socket

import pytest
from grpc import StatusCode

from tests.cluster.harness import (
    TIMEOUT_S,
    TINY,
    TINY_BLOCK_BYTES,
    Server,
    answer,
    failure_of,
    long_request,
    pb,
    serve_failure,
)


@pytest.fixture
def listener():
    """A port that is taken, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        taken.settimeout(TIMEOUT_S)
        yield taken


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(TINY, tmp_path / "model")


@pytest.mark.parametrize("flag", ["--grpc", "--http"])
def test_port_in_use_fails_before_the_model_is_looked_at(shoal, listener, tmp_path, flag):
    address = f"127.0.0.1:{listener.getsockname()[1]}"
    status, log = serve_failure(shoal, tmp_path, flag, address)
    assert status == 1 and f"shoal: {flag}" in log and address in log and "in use" in log


@pytest.mark.parametrize(
    "flags",
    [
        ["--grpc", "50051"],
        ["--kv-type", "q4_k"],
        ["--quant", "q3"],
        ["--max-batch", "0"],
        ["--max-queue", "-1"],
        ["--name", ""],
    ],
    ids=" ".join,
)
def test_bad_option_is_bad_usage(shoal, flags):
    status, log = serve_failure(shoal, TINY, *flags)
    assert status == 2 and flags[0] in log


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_truncated_file_is_named(shoal, copy, name):
    content = (copy / name).read_bytes()
    (copy / name).write_bytes(content[: len(content) // 2])
    status, log = serve_failure(shoal, copy)
    assert status == 1 and name in log.splitlines()[-1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "mamba"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"intermediate_size": 128}, "shape"),
    ],
)
def test_config_that_cannot_be_served_is_explained(shoal, copy, change, cause):
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | change))
    status, log = serve_failure(shoal, copy)
    assert status == 1 and cause in log.splitlines()[-1]


def test_context_follows_the_options(shoal):
    with Server(shoal, TINY, "--max-context", 100) as server:
        assert (server.model().name, server.model().max_context) == (str(TINY), 100)
    with Server(shoal, TINY, env={"SHOAL_KV_MEMORY": str(10 * TINY_BLOCK_BYTES)}) as server:
        assert (server.model().max_context, server.model().load.kv_blocks_total) == (320, 10)
        assert "320" in server.log
    status, log = serve_failure(shoal, TINY, "--max-context", "5000")
    assert status == 1 and "4096" in log.splitlines()[-1]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_probes_and_signals_work_during_a_download(shoal, listener, tmp_path, stop):
    env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{listener.getsockname()[1]}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_TOKEN": "",
        "no_proxy": "*",
    }
    with Server(shoal, "example/stuck", env=env, wait=False) as server, listener.accept()[0]:
        assert server.get("/healthz")[0] == 200
        assert server.get("/readyz") == (503, "the model is still loading; retry later\n")
        assert not server.is_serving()
        for call in [
            lambda: server.complete(prompt="a"),
            lambda: server.stub.Tokenize(pb.TokenizeRequest(text="a")),
            server.model,
        ]:
            assert failure_of(call) == (
                StatusCode.UNAVAILABLE,
                "the model is still loading; retry later",
            )
        server.process.send_signal(stop)
        assert server.wait_for_exit() == 0


def test_signal_works_while_another_process_packs(shoal, tmp_path):
    (tmp_path / "packs").mkdir()
    with (tmp_path / "packs" / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with Server(shoal, TINY, "--cache-dir", tmp_path, wait=False) as server:
            server.wait_for_log("waiting for another process")
            assert server.get("/readyz")[0] == 503


def test_pack_found_damaged_is_rebuilt_without_a_restart(shoal, tmp_path):
    with Server(shoal, TINY, "--cache-dir", tmp_path) as server:
        expected = answer(server.complete(**long_request(max_tokens=8)))
    largest = max((tmp_path / "packs").iterdir(), key=lambda path: path.stat().st_size)
    sound = largest.read_bytes()
    largest.write_bytes(sound[:100] + b"damage" + sound[106:])
    with Server(shoal, TINY, "--cache-dir", tmp_path) as server:
        server.wait_for_log("reloading a replica: .*damaged")
        assert answer(server.complete(**long_request(max_tokens=8))) == expected
        assert largest.read_bytes() == sound


def test_signal_lets_running_streams_finish(shoal, tiny):
    with Server(shoal, TINY) as server:
        held = server.hold()
        server.process.send_signal(signal.SIGTERM)
        server.wait_for_log("SIGTERM: waiting up to 25 s")
        assert (server.get("/healthz")[0], server.get("/readyz")[0]) == (200, 503)
        assert not server.is_serving()
        status, message = failure_of(lambda: server.complete(prompt="a"))
        assert status == StatusCode.UNAVAILABLE and "shutting down" in message
        assert answer(held.finish()) == answer(tiny.complete(**long_request()))
        assert server.wait_for_exit() == 0
        assert "unfinished" not in server.log


def test_signal_waits_for_a_finished_answer_to_be_read(shoal):
    with Server(shoal, TINY, "--drain-timeout", 3600) as server:
        held = server.hold(max_tokens=200)
        server.wait_for_log(f"id={held.request_id} outcome=length")
        server.process.send_signal(signal.SIGTERM)
        server.wait_for_log("SIGTERM: waiting")
        assert len(held.finish().token_ids) == 200
        assert server.wait_for_exit() == 0


@pytest.mark.parametrize(("drain_s", "signal_count"), [(3600, 2), (1, 1)])
def test_second_signal_or_drain_timeout_ends_streams(shoal, drain_s, signal_count):
    with Server(shoal, TINY, "--drain-timeout", drain_s) as server:
        held = server.hold()
        for _ in range(signal_count):
            server.process.send_signal(signal.SIGINT)
            server.wait_for_log("SIGINT: waiting")
        server.wait_for_log("unfinished requests: 1")
        assert failure_of(held.finish)[0] == StatusCode.UNAVAILABLE
        assert server.wait_for_exit() == 0
