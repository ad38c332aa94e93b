"""Workers on GPUs, which are simulated, and what happens on a host that has none."""

import ctypes
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.cluster.cluster import Cluster
from tests.cluster.harness import MODELS, TINY, Server, answer, merge, serve_failure, wait_until
from tests.cluster.test_serve_workers import admin, workers_of

MIB = 1 << 20
TWO_GPUS = {"SHOAL_SIM_GPUS": "2"}
# A step is about 25 kernels, so this comes after some tokens of a stream, and before its last.
FAILS_MIDWAY = {"SHOAL_SIM_FAIL_KERNEL": "400"}
FAILURE = "the GPU cuda:0 has failed"


def request(seed=1, max_tokens=24):
    fields = {"ignore_eos": True, "logits_digest": True}
    return {"prompt": f"story {seed}", "seed": seed, "max_tokens": max_tokens, **fields}


def has_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


@pytest.mark.skipif(has_driver(), reason="this host has a driver")
def test_without_a_driver_auto_takes_the_cpu_and_cuda_says_what_is_missing(shoal):
    causes = ("there is no NVIDIA driver", "this build of shoal has no CUDA backend")
    with Server(shoal, TINY, "--device", "auto") as server:
        assert workers_of(server)["worker-0"]["device"] == "cpu"
        assert "DEVICE" not in admin(server, "status")
    (cause,) = (cause for cause in causes if f"using the CPU: {cause}" in server.log)
    for device in ("cuda:0", "cuda:all"):
        status, log = serve_failure(shoal, TINY, "--device", device)
        assert status == 1 and f"--device {device}: {cause}" in log


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("DRIVER", "0", "there is no NVIDIA driver"),
        ("DRIVER", "12040", "the NVIDIA driver supports CUDA 12.4, and this build needs 13.0"),
        ("GPUS", "0", "the NVIDIA driver finds no GPU"),
        ("ARCHITECTURE", "75", "Simulated GPU is sm_75, and shoal needs sm_80"),
    ],
)
def test_an_unusable_gpu_is_explained(shoal_sim, monkeypatch, setting, value, cause):
    monkeypatch.setenv(f"SHOAL_SIM_{setting}", value)
    status, log = serve_failure(shoal_sim, TINY, "--device", "cuda")
    assert status == 1 and f"--device cuda:0: {cause}" in log
    with Server(shoal_sim, TINY, "--device", "auto") as server:
        assert f"using the CPU: {cause}" in server.log


def test_auto_takes_a_gpu_and_kv_takes_most_of_its_memory(shoal_sim):
    env = {"SHOAL_SIM_MEMORY_MIB": "512", "SHOAL_KV_MEMORY": ""} | TWO_GPUS
    with Server(shoal_sim, TINY, "--device", "auto", "--max-batch", 512, env=env) as server:
        (worker,) = workers_of(server).values()
        assert (worker["device"], worker["numerics_class"]) == ("cuda:0", "cuda-sim-2")
        assert 400 * MIB < worker["memory_bytes"] < 512 * MIB * 0.9
        assert worker["kv_blocks_total"] * 8192 > worker["memory_bytes"] * 0.9
        assert "cuda:0" in admin(server, "status")
        assert len(server.complete(**request(max_tokens=3)).token_ids) == 3
    assert "--device cuda:all uses them all" in server.log


def test_kv_leaves_room_for_the_steps_of_a_large_batch(shoal_sim):
    env = {"SHOAL_SIM_MEMORY_MIB": "64", "SHOAL_KV_MEMORY": ""}
    with Server(shoal_sim, TINY, "--device", "cuda", "--max-batch", 1024, env=env) as server:
        assert len(server.complete(**request(max_tokens=3)).token_ids) == 3


def test_a_second_model_comes_and_goes_beside_the_first(shoal_sim):
    def replicas():
        return [each["state"] for each in workers_of(server)["worker-0"]["replicas"]]

    with Server(shoal_sim, TINY, "--device", "cuda", "--name", "first") as server:
        short = request(max_tokens=4)
        expected = answer(server.complete(model="first", **short))
        admin(server, "model", "add", MODELS / "gpt2", "--name", "second")
        wait_until(lambda: replicas() == ["ready", "ready"])
        assert answer(server.complete(model="second", **short)) != expected
        admin(server, "model", "remove", "second")
        wait_until(lambda: replicas() == ["ready"])
        assert answer(server.complete(model="first", **short)) == expected
    assert "(pid " not in server.log


def test_a_cache_that_the_gpu_cannot_hold_fails_the_load_with_the_figures(shoal_sim):
    status, log = serve_failure(shoal_sim, TINY, "--device", "cuda", "--kv-memory", "2G")
    assert status == 1 and "the KV cache needs 2.0 GiB of memory" in log


def test_serve_gives_each_usable_gpu_a_worker(shoal_sim):
    env = {"SHOAL_SIM_GPUS": "3", "SHOAL_SIM_ARCHITECTURE": "90,75,80"}
    with Server(shoal_sim, TINY, "--device", "cuda:all", env=env) as server:
        assert [each["device"] for each in workers_of(server).values()] == ["cuda:0", "cuda:2"]
    assert "leaving out cuda:1" in server.log


def test_more_workers_than_gpus_take_them_in_turn_and_divide_their_memory(shoal_sim):
    with Server(shoal_sim, TINY, "--device", "auto", "--workers", 3, env=TWO_GPUS) as server:
        workers = list(workers_of(server).values())
    assert [each["device"] for each in workers] == ["cuda:0", "cuda:1", "cuda:0"]
    assert [each["memory_bytes"] < 512 * MIB for each in workers] == [True, False, True]
    assert "more than the 2 GPUs" in server.log


def test_a_stream_outlives_the_only_gpu_of_serve(shoal_sim):
    with Server(shoal_sim, TINY, "--device", "cuda") as server:
        expected = answer(server.complete(**request()))
    with Server(shoal_sim, TINY, "--device", "cuda", env=FAILS_MIDWAY) as server:
        assert answer(merge(server.generate(**request()))) == expected
        assert FAILURE in admin(server, "events")
    assert "exited with status 1; starting it again" in server.log


def test_a_failed_gpus_streams_finish_on_another_and_never_on_a_cpu(shoal_sim, tmp_path):
    with Cluster(shoal_sim, tmp_path) as cluster, ThreadPoolExecutor() as readers:
        coordinator = cluster.add_coordinator()
        doomed = cluster.add_worker("--device", "cuda", env=FAILS_MIDWAY)
        cluster.add_model()
        streams = [readers.submit(merge, coordinator.generate(**request(n))) for n in range(2)]
        problem = wait_until(lambda: coordinator.ask("Status").workers[0].problem)
        assert problem.startswith(FAILURE)
        assert doomed.wait_for_exit() == 1 and f"shoal: {FAILURE}" in doomed.log

        cpu = cluster.add_worker("--device", "cpu")
        cluster.wait_for_replicas(1)
        on_cpu = coordinator.complete(**request(0))
        assert list(on_cpu.workers) == [cpu.id]
        spare = cluster.add_worker("--device", "cuda")
        moved = [stream.result() for stream in streams]
        assert [list(one.workers) for one in moved] == [[doomed.id, spare.id]] * 2

        cpu.terminate()
        for seed, response in enumerate(moved):
            assert answer(response) == answer(coordinator.complete(**request(seed)))
        assert moved[0].logits_digest != on_cpu.logits_digest


def neighbouring_ports():
    """The first of two that are free."""
    with ExitStack() as stack:
        first, second = (stack.enter_context(socket.socket()) for _ in range(2))
        first.bind(("127.0.0.1", 0))
        port = first.getsockname()[1]
        try:
            second.bind(("127.0.0.1", port + 1))
        except (OSError, OverflowError):
            return None
        return port


@pytest.mark.parametrize("fixed_port", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_worker_for_all_gpus_supervises_one_on_each(shoal_sim, tmp_path, fixed_port):
    def workers():
        return {each["id"]: each for each in cluster.status()["workers"]}

    with Cluster(shoal_sim, tmp_path) as cluster:
        cluster.add_coordinator()
        port = wait_until(neighbouring_ports) if fixed_port else 0
        flags = ["--device", "cuda:all", "--grpc", f"127.0.0.1:{port}"]
        parent = cluster.add_worker(*flags, id="box", env=TWO_GPUS)
        cluster.add_model(replicas=2)
        wait_until(lambda: parent.get("/loadedz")[0] == 200)
        before = workers()
        assert {name: each["device"] for name, each in before.items()} == {
            "box-gpu0": "cuda:0",
            "box-gpu1": "cuda:1",
        }
        if fixed_port:
            assert before["box-gpu1"]["address"] == f"127.0.0.1:{port + 1}"

        victim = before["box-gpu1"]
        os.kill(victim["pid"], signal.SIGKILL)
        wait_until(lambda: workers()["box-gpu1"]["pid"] != victim["pid"])
        cluster.wait_for_replicas(2)
        after = workers()
        assert after["box-gpu1"]["address"] == victim["address"]
        assert after["box-gpu0"]["pid"] == before["box-gpu0"]["pid"]
        assert (parent.get("/healthz")[0], parent.get("/readyz")[0]) == (200, 200)

        # As systemd does, which signals every process; the parent then signals them too.
        parent.terminate(wait=False)
        for each in after.values():
            with suppress(ProcessLookupError):
                os.kill(each["pid"], signal.SIGTERM)
        parent.expect_clean_exit()
        assert not cluster.records("workers/")  # They gave up their leases.
        assert not any(Path(f"/proc/{each['pid']}").exists() for each in after.values())
        assert parent.log.count("ready grpc=") == 1 and parent.log.count("(pid ") == 1
