"""GGUF files as MODEL, from a path and from the hub, whole and split over two workers."""

import shutil
from contextlib import closing

import pytest

from tests.cli.mock_hub import MockHub
from tests.cluster.cluster import Cluster
from tests.cluster.harness import MODELS, Server, answer, serve_failure, wait_until
from tests.cluster.mirrors import hub_env

WHOLE = MODELS / "gguf" / "llama" / "model.gguf"
SPLIT = MODELS / "gguf" / "mistral-split"
PROBE = {"prompt": "a b", "max_tokens": 8, "seed": 1, "ignore_eos": True, "logits_digest": True}


@pytest.fixture
def cluster(shoal, tmp_path):
    with Cluster(shoal, tmp_path) as cluster:
        yield cluster


def answer_alone(shoal, model):
    with Server(shoal, model) as server:
        assert server.model().name == str(model)
        return answer(server.complete(**PROBE))


def test_a_tag_is_served_with_tp_2_and_the_coordinator_keeps_only_a_header(
    shoal, cluster, tmp_path
):
    with closing(MockHub()) as hub:
        hub.publish("owner/tiny", {"t-Q4_K_M.gguf": WHOLE.read_bytes(), "t-Q8_0.gguf": b"other"})
        coordinator = cluster.add_coordinator(env=hub_env(hub, tmp_path / "c"))
        for index in range(2):
            cluster.add_worker(env=hub_env(hub, tmp_path / f"w{index}"))
        cluster.add_model("owner/tiny@main:q4_k_m", "--tp", "2", replicas=1)
    assert answer(coordinator.complete(**PROBE)) == answer_alone(shoal, WHOLE)
    assert not any(request.name == "t-Q8_0.gguf" for request in hub.requests)
    (header,) = (tmp_path / "c").rglob("*.gguf")
    assert header.stat().st_size < WHOLE.stat().st_size / 10


def test_a_relative_link_to_a_later_part_stands_for_the_whole_model(
    shoal, cluster, tmp_path, monkeypatch
):
    """As in a snapshot of the Hugging Face cache, only the links have the parts' names."""
    for index, part in enumerate(sorted(SPLIT.glob("*.gguf"))):
        link = tmp_path / part.with_suffix(".GGUF").name
        link.symlink_to(shutil.copy(part, tmp_path / f"blob-{index}"))
    cluster.start(model=None)
    monkeypatch.chdir(tmp_path)  # The daemons keep their own working folder.
    cluster.add_model(link.name)
    assert answer(cluster.coordinator.complete(**PROBE)) == answer_alone(shoal, SPLIT)


def wait_for_refusal(coordinator):
    wait_until(
        lambda: any(
            "not the one that the model was added with" in model.problem
            for model in coordinator.ask("Status").models
        )
    )


def add_from_a_mirror_that_then_alters_it(cluster, hub, folder):
    content = WHOLE.read_bytes()
    commit = hub.publish("owner/tiny", {"t.gguf": content})
    cluster.add_coordinator(env=hub_env(hub, folder)).ask("AddModel", model="owner/tiny")
    files = hub.commits["owner/tiny"][commit]
    files["t.gguf"] = content.replace(b"file_type", b"file_typo")
    return files


def test_a_worker_refuses_another_header_until_its_mirror_is_mended(cluster, tmp_path):
    with closing(MockHub()) as hub:
        files = add_from_a_mirror_that_then_alters_it(cluster, hub, tmp_path / "c")
        cluster.add_worker(env=hub_env(hub, tmp_path / "w"))
        wait_for_refusal(cluster.coordinator)
        assert not list((tmp_path / "w").rglob("blobs"))
        files["t.gguf"] = WHOLE.read_bytes()
        cluster.wait_for_replicas(1, "owner/tiny")


def test_a_worker_refuses_a_file_that_is_not_that_of_its_header(cluster, tmp_path):
    with closing(MockHub()) as hub:
        files = add_from_a_mirror_that_then_alters_it(cluster, hub, tmp_path / "c")
        hub.fail("GET", "t.gguf", body=WHOLE.read_bytes())
        cluster.add_worker(env=hub_env(hub, tmp_path / "w"))
        wait_for_refusal(cluster.coordinator)
    (header,) = (tmp_path / "w").glob("*/.shoal/*/headers/t.gguf")
    (whole,) = (tmp_path / "w").glob("*/snapshots/*/t.gguf")
    assert WHOLE.read_bytes().startswith(header.read_bytes())
    assert whole.read_bytes() == files["t.gguf"]


def test_serve_names_the_choices_in_a_folder_of_several_models(shoal, tmp_path):
    for name in ("a.gguf", "b.gguf"):
        (tmp_path / name).symlink_to(WHOLE)
    status, log = serve_failure(shoal, tmp_path)
    assert status == 1
    assert "holds several GGUF models" in log
