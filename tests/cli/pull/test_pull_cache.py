"""What `shoal pull` leaves in the cache or a folder, and who else can read it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.mock_hub import WAIT_S, digest_of
from tests.cli.pull.client import (
    FILES,
    NO_WAIT,
    REPO,
    TEXT_FILES,
    WEIGHTS,
    contents,
    limit_file_size,
    sharded,
)


@pytest.mark.parametrize("mirror", [False, True])
def test_fills_the_standard_cache_with_only_what_serving_needs(hub, client, mirror):
    hub.mirror = mirror
    commit = hub.publish(REPO, FILES | {"pytorch_model.bin": b"x", "onnx/model.onnx": b"y"})
    folder = client.pull()
    assert folder == client.repo / "snapshots" / commit
    assert contents(folder) == FILES
    for name, content in FILES.items():
        assert os.readlink(folder / name) == f"../../blobs/{digest_of(name, content)}"
    assert (client.repo / "refs/main").read_text() == commit
    absent = ["generation_config.json", "quantize_config.json", "quant_config.json"]
    assert contents(client.repo / ".no_exist") == {f"{commit}/{name}": b"" for name in absent}


@pytest.mark.parametrize("name", ["quantize_config.json", "quant_config.json"])
def test_brings_the_settings_of_a_quantised_checkpoint(hub, client, name):
    files = FILES | {name: b'{"bits": 4}'}
    hub.publish(REPO, files)
    assert contents(client.pull(REPO, "--to", "copy")) == files


def test_fetches_each_shard_of_an_index_once(hub, client):
    files = sharded("a-1.safetensors", "deep/b 2#?.safetensors")
    hub.publish(REPO, files | {"consolidated.safetensors": b"duplicate"})
    assert contents(client.pull()) == files
    assert len(hub.downloads("a-1.safetensors")) == 1


@pytest.mark.parametrize(
    ("env", "cache"),
    [
        ({"XDG_CACHE_HOME": "{}/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "{}/x", "HF_HOME": "{}/h"}, "h/hub"),
        ({"HF_HOME": "{}/h", "HF_HUB_CACHE": "{}/c"}, "c"),
        ({"HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": ""}, ".cache/huggingface/hub"),
    ],
)
def test_environment_places_the_cache(client, env, cache):
    folder = client.pull(**{name: value.format(client.home) for name, value in env.items()})
    assert folder.parents[2] == client.home / cache


def test_revision_may_be_a_branch_with_slashes_or_a_commit(hub, client):
    files = FILES | {"config.json": b"{}"}
    commit = hub.publish(REPO, files, "refs/pr/3")
    assert contents(client.pull(f"{REPO}@refs/pr/3")) == files
    assert client.pull(f"{REPO}@{commit}").name == commit
    assert contents(client.repo / "refs") == {"refs/pr/3": commit.encode()}


def test_follows_a_renamed_repository(hub, client):
    hub.renamed["old"] = REPO
    assert contents(client.pull("old")) == FILES


def test_pull_follows_the_branch_and_reuses_unchanged_files(hub, client):
    old = client.pull()
    files = FILES | {"generation_config.json": b'{"top_k": 1}'}
    hub.publish(REPO, files)
    assert contents(client.pull()) == files
    assert contents(old) == FILES
    assert len(hub.downloads(WEIGHTS)) == 1


def test_failed_refresh_leaves_the_old_snapshot_in_use(hub, client):
    old = client.pull()
    hub.publish(REPO, FILES | {WEIGHTS: b"new"})
    hub.fail("GET", WEIGHTS, times=99, status=503, headers=NO_WAIT)
    assert "HTTP 503" in client.refusal()
    assert client.pull(HF_HUB_OFFLINE="1") == old


@pytest.mark.parametrize("damage", ["flipped", "deleted", "ref"])
def test_pull_repairs_the_cache(client, damage):
    client.pull()
    if damage == "flipped":
        client.blob.write_bytes(FILES[WEIGHTS][::-1])
    elif damage == "deleted":
        client.blob.unlink()
    else:
        (client.repo / "refs/main").write_text("../..")
    folder = client.pull()
    assert contents(folder) == FILES
    assert client.pull(HF_HUB_OFFLINE="1") == folder


def test_tokenize_fetches_no_weights_and_then_needs_no_network(hub, client, real_files):
    ids = client.run("tokenize", REPO, "hello")
    assert not [request for request in hub.requests if "safetensors" in request.name]
    hub.publish(REPO, FILES)
    hub.requests.clear()
    assert client.run("tokenize", REPO, "hello") == ids
    assert hub.requests == []
    assert "only partly in the cache" in client.refusal(HF_HUB_OFFLINE="1")


def test_pulled_model_loads_with_no_request(hub, client, real_files):
    client.pull()
    hub.requests.clear()
    (client.home / "text").write_text("the quick brown fox jumps over the lazy dog")
    client.run("perplexity", REPO, "text", "--threads", "1")
    assert hub.requests == []


def test_unmarked_optional_files_are_asked_for_once(hub, client, real_files, dead_url):
    folder = client.pull()
    mark = client.repo / ".no_exist" / folder.name / "chat_template.jinja"
    mark.unlink()
    client.run("tokenize", REPO, "hello", HF_ENDPOINT=dead_url)
    assert "using the cached" in client.log
    assert not mark.exists()
    client.run("tokenize", REPO, "hello")
    assert mark.exists()


# Offline


def test_offline_uses_the_cache_or_says_why_not(hub, client):
    assert "HF_HUB_OFFLINE" in client.refusal(HF_HUB_OFFLINE="1")
    assert hub.requests == []
    folder = client.pull()
    hub.requests.clear()
    assert client.pull(HF_HUB_OFFLINE="TRUE") == folder
    assert hub.requests == []


def test_unreachable_hub_falls_back_to_the_cache(client, dead_url):
    folder = client.pull()
    assert client.pull(HF_ENDPOINT=dead_url) == folder
    assert "may be out of date" in client.log


# --to


def test_to_writes_a_folder_of_real_files(hub, client):
    files = sharded("a.safetensors", "deep/b.safetensors")
    hub.publish(REPO, files)
    folder = client.pull(REPO, "--to", "out/model")
    assert folder == client.home / "out/model"
    assert contents(folder) == files
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    assert client.pull(REPO, "--to", "out/model") == folder
    assert contents(client.pull("out/model", "--to", "copy", HF_HUB_OFFLINE="1")) == files


@pytest.mark.parametrize("name", [WEIGHTS, "generation_config.json"])
def test_to_never_overwrites_or_mixes_with_another_model(client, name):
    (client.home / "out").mkdir()
    (client.home / "out" / name).write_bytes(FILES[WEIGHTS][::-1])
    assert f"out/{name} exists" in client.refusal(REPO, "--to", "out")
    assert contents(client.home / "out") == {name: FILES[WEIGHTS][::-1]}


def test_to_leaves_no_partial_file_on_a_full_disk(client):
    client.pull()
    assert f"cannot write out/{WEIGHTS}" in client.refusal(
        REPO, "--to", "out", preexec_fn=limit_file_size
    )
    assert contents(client.home / "out") == TEXT_FILES


# Other programs


def run_hub_library(client, code, **env):
    pytest.importorskip("huggingface_hub")
    command = [sys.executable, "-c", f"import huggingface_hub as hub\n{code}"]
    env = client.env | {"HF_HUB_DISABLE_TELEMETRY": "1"} | env
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=WAIT_S)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.mark.full
def test_huggingface_hub_reads_our_cache(client):
    folder = client.pull()
    code = f"""
print(hub.hf_hub_download("{REPO}", "{WEIGHTS}"))
print(hub.try_to_load_from_cache("{REPO}", "generation_config.json") is hub._CACHED_NO_EXIST)
scan = hub.scan_cache_dir()
print(scan.warnings, scan.size_on_disk)
"""
    size = sum(map(len, FILES.values()))
    lines = run_hub_library(client, code, HF_HUB_OFFLINE="1")
    assert lines == [str(folder / WEIGHTS), "True", f"[] {size}"]


@pytest.mark.full
def test_we_read_huggingface_hubs_cache(hub, client):
    run_hub_library(client, f"for name in {list(FILES)}: hub.hf_hub_download('{REPO}', name)")
    hub.requests.clear()
    assert contents(client.pull(HF_HUB_OFFLINE="1")) == FILES
    assert contents(client.pull()) == FILES
    assert {request.method for request in hub.requests} == {"HEAD"}


def test_downloads_a_real_model(hub_model):
    folder = hub_model("distilbert/distilgpt2")
    assert json.loads((folder / "config.json").read_text())["model_type"] == "gpt2"
    tokenizer = folder / "tokenizer.json"
    assert Path(os.readlink(tokenizer)).name == digest_of(tokenizer.name, tokenizer.read_bytes())
    assert (folder / WEIGHTS).stat().st_size > 300e6


def test_plan_fetches_only_the_config_and_a_pull_then_gets_the_rest(client, hub):
    assert "Recommended" in client.run("plan", REPO)
    assert set(contents(next((client.repo / "snapshots").iterdir()))) == {"config.json"}
    hub.requests.clear()
    assert "Recommended" in client.run("plan", REPO)
    assert hub.requests == []
    client.run("pull", REPO)
    assert contents(next((client.repo / "snapshots").iterdir())) == FILES
