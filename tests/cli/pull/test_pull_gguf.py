"""GGUF models on the hub: which file a tag picks, and how little is fetched."""

import json
import shutil

import pytest

from tests.cli.mock_hub import LISTING
from tests.cli.pull.client import FILES, NO_WAIT, REPO, WEIGHTS, contents

PARTS = [f"Q8_0/tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
NAMES = [
    "tiny.Q4_K_M.gguf",
    "tiny-UD-Q4_K_M.gguf",
    "tiny-q4_0.GGUF",
    "tiny-q4_0-00001-of-00002.gguf",
    "tiny-q4_0-00002-of-00002.gguf",
    "tiny-Q4_0_4_4.gguf",
    "tiny-UD-IQ4_XS.gguf",
    "BF16/tiny.gguf",
    "tiny-f16.gguf",
    "mmproj-tiny-f16.gguf",
    "mtp-tiny-f16.gguf",
    "tiny.imatrix.gguf",
    *PARTS,
]


def files_named(*names):
    return {name: name.encode() for name in names}


@pytest.fixture
def snapshot(hub, client):
    return client.repo / "snapshots" / hub.publish(REPO, files_named(*NAMES))


@pytest.fixture
def split_model(hub, source_dir):
    """A real model in three parts. Returns the path of the first, and the repository's files."""
    paths = sorted((source_dir / "tests/data/models/gguf/mistral-split").glob("*.gguf"))
    files = {f"F16/{path.name}": path.read_bytes() for path in paths}
    hub.publish(REPO, files)
    return paths[0], files


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        (":Q4_K_M", ["tiny.Q4_K_M.gguf"]),
        (":ud-q4_k_m", ["tiny-UD-Q4_K_M.gguf"]),
        (":Q4_0", ["tiny-q4_0.GGUF"]),
        (":IQ4_XS", ["tiny-UD-IQ4_XS.gguf"]),
        (":F16", ["tiny-f16.gguf"]),
        (":bf16", ["BF16/tiny.gguf"]),
        (":Q8_0", PARTS),
        (":tiny-Q4_0_4_4.gguf", ["tiny-Q4_0_4_4.gguf"]),
        ("", ["tiny.Q4_K_M.gguf"]),
    ],
)
def test_tag_brings_its_files_and_no_others(hub, client, snapshot, tag, names):
    assert client.pull(REPO + tag) == snapshot / names[0]
    assert contents(snapshot) == files_named(*names)
    hub.requests.clear()
    assert client.pull(REPO + tag, HF_HUB_OFFLINE="1") == snapshot / names[0]
    assert hub.requests == []


@pytest.mark.parametrize("suffix", [":Q2_K@refs/pr/3", "@refs/pr/3:Q2_K"])
def test_tag_goes_before_or_after_a_revision(hub, client, suffix):
    commit = hub.publish(REPO, files_named("tiny-Q2_K.gguf"), "refs/pr/3")
    assert client.pull(REPO + suffix) == client.repo / "snapshots" / commit / "tiny-Q2_K.gguf"


@pytest.mark.parametrize(
    ("names", "tag", "message"),
    [
        (
            NAMES,
            ":Q4_K",
            "tagged 'Q4_K'; its tags are Q4_K_M, UD-Q4_K_M, q4_0, Q4_0_4_4, UD-IQ4_XS, BF16, f16,"
            " Q8_0",
        ),
        (["a-Q2_K.gguf", "a-Q6_K.gguf"], "", f"give {REPO}:TAG with one of Q2_K, Q6_K"),
        (["a-Q2_K.gguf", "b-Q2_K.gguf"], ":Q2_K", "FILE with one of a-Q2_K.gguf, b-Q2_K.gguf"),
        ([f"{i}-Q{i}_K.gguf" for i in range(999)], ":F16", ", ..."),
        (PARTS[:1], ":Q8_0", f"lacks the part {PARTS[1]}; choose another tag"),
        ([WEIGHTS, "../a-Q8_0.gguf"], ":Q8_0", "for its safetensors leave out ':Q8_0'"),
    ],
)
def test_tag_that_picks_no_one_model_says_what_there_is(hub, client, names, tag, message):
    hub.publish(REPO, files_named(*names))
    assert client.refusal(REPO + tag).endswith(message)
    assert not (client.repo / "blobs").exists()


@pytest.mark.parametrize("repo", [REPO, "acme/tiny-GGUF"])
def test_with_no_tag_safetensors_win_and_a_stub_of_a_config_does_not(hub, client, repo):
    hub.publish(repo, FILES | files_named("only-Q2_K.gguf"))
    assert contents(client.pull(repo)) == FILES
    client.env["HF_HOME"] = str(client.home / "fresh")
    hub.publish(repo, files_named("config.json", "only-Q2_K.gguf"))
    assert client.pull(repo).name == "only-Q2_K.gguf"


def test_mirror_with_no_listing_still_serves_safetensors(hub, client):
    hub.publish("acme/not-gguf", FILES)
    hub.fail("GET", LISTING, times=2, status=404)
    assert contents(client.pull("acme/not-gguf")) == FILES
    assert "did not serve the list of files" in client.refusal("acme/not-gguf:Q8_0")


@pytest.mark.parametrize("body", [b"<html>", b'{"sha": "../../x", "siblings": []}'])
def test_bad_listing_never_becomes_a_path(hub, client, body):
    hub.fail("GET", LISTING, body=body)
    assert "list of" in client.refusal(f"{REPO}:Q8_0")
    assert contents(client.home) == {}


def test_cache_serves_when_the_hub_cannot(hub, client, snapshot, dead_url):
    hub.fail("GET", LISTING, status=503, headers=NO_WAIT)
    first = client.pull(f"{REPO}:Q8_0")
    assert client.pull(f"{REPO}:Q8_0", HF_ENDPOINT=dead_url) == first
    assert "may be out of date" in client.log
    assert "only partly in the cache" in client.refusal(f"{REPO}:F16", HF_HUB_OFFLINE="1")
    assert "its tags are" in client.refusal(f"{REPO}:Q3_K", HF_HUB_OFFLINE="1")

    # As another program would have left it.
    (client.repo / ".shoal" / snapshot.name / "files").unlink()
    assert client.pull(f"{REPO}:q8_0", HF_HUB_OFFLINE="1") == first
    assert client.pull(REPO, HF_HUB_OFFLINE="1") == first
    (snapshot / PARTS[1]).unlink()
    assert "only partly in the cache" in client.refusal(f"{REPO}:Q8_0", HF_HUB_OFFLINE="1")


def test_to_copies_every_part_beside_other_models(client, snapshot):
    first = client.pull(f"{REPO}:Q8_0", "--to", "out")
    assert first == client.home / "out" / "tiny-Q8_0-00001-of-00002.gguf"
    client.pull(f"{REPO}:F16", "--to", "out")
    wanted = {name.rpartition("/")[2]: name.encode() for name in [*PARTS, "tiny-f16.gguf"]}
    assert contents(first.parent) == wanted
    assert client.pull("out/tiny-Q8_0-00002-of-00002.gguf", "--to", "again").name == first.name


def test_tokenize_and_plan_keep_only_headers(hub, client, split_model):
    local, files = split_model
    model = f"{REPO}:F16"
    assert client.run("tokenize", model, "hello") == client.run("tokenize", local, "hello")
    headers = contents(next(client.repo.glob(".shoal/*/headers")))
    assert headers.keys() == files.keys()
    assert all(
        files[name].startswith(kept) and files[name] != kept for name, kept in headers.items()
    )
    assert not (client.repo / "blobs").exists()

    hub.requests.clear()
    plans = [
        client.run("plan", name, "--memory", "1G").replace(name, "") for name in (model, str(local))
    ]
    assert plans[0] == plans[1]
    assert hub.requests == []

    (client.home / "text").write_text("the quick brown fox jumps over the lazy dog")
    client.run("perplexity", model, "text", "--threads", "1")
    assert contents(next((client.repo / "snapshots").iterdir())) == files
    header = next(client.repo.glob(".shoal/*/headers/F16/*"))
    client.run("perplexity", header, "text", status=1)
    assert "is truncated" in client.log


@pytest.fixture
def model(source_dir):
    return (source_dir / "tests/data/models/gguf/llama/model.gguf").read_bytes()


@pytest.mark.parametrize("tag", [":Q4_K_M", ""])
def test_using_one_tag_leaves_the_others_at_their_commits(hub, client, model, tag):
    files = {"t-Q4_K_M.gguf": model, "t-Q8_0.gguf": model}
    old = hub.publish(REPO, files)
    first = client.pull(REPO + tag)
    new = hub.publish(REPO, files | files_named("README.md"))
    client.run("plan", f"{REPO}:Q8_0")
    assert (client.repo / "refs/main").read_text() == old
    client.pull(f"{REPO}:Q8_0")
    assert (client.repo / "refs/main").read_text() == new
    assert client.pull(REPO + tag.lower(), HF_HUB_OFFLINE="1") == first
    assert client.pull(REPO + tag).parent.name == new


def test_headers_alone_leave_no_ref_for_other_programs_and_yield_to_weights(hub, client, model):
    hub.publish(REPO, {"t-Q8_0.gguf": model})
    client.run("plan", REPO)
    # huggingface_hub's scan wants this folder, and a snapshot for each ref.
    assert (client.repo / "snapshots").is_dir()
    assert not (client.repo / "refs").exists()
    hub.requests.clear()
    client.run("plan", REPO)
    assert hub.requests == []
    hub.publish(REPO, {"t-Q8_0.gguf": b"newer"})
    first = client.pull(f"{REPO}:Q8_0")
    assert client.pull(REPO, HF_HUB_OFFLINE="1") == first


def test_repository_that_turns_to_safetensors_stays_so(hub, client, snapshot):
    assert client.pull().parent == snapshot
    hub.publish(REPO, FILES)
    assert client.pull() == client.pull(HF_HUB_OFFLINE="1")


def test_tag_is_matched_against_the_hubs_list_of_the_cached_commit(hub, client, model):
    commit = hub.publish(REPO, {"t-UD-Q4_K_M.gguf": model, "t-Q4_K_M.gguf": model})
    client.pull(f"{REPO}:UD-Q4_K_M")
    shutil.rmtree(client.repo / ".shoal")  # As another program would have left it.
    hub.publish(REPO, files_named("t-Q4_K_M.gguf"))
    hub.fail("GET", LISTING, status=404)
    client.run("plan", f"{REPO}:Q4_K_M")
    assert "using the cached" in client.log
    client.run("plan", f"{REPO}:Q4_K_M")
    assert (client.repo / ".shoal" / commit / "headers/t-Q4_K_M.gguf").exists()
    hub.requests.clear()
    client.run("plan", f"{REPO}:Q4_K_M")
    assert hub.requests == []


@pytest.mark.parametrize(("tag", "listed"), [(":Q8_0", "t-Q2_K.gguf"), ("", WEIGHTS)])
def test_pull_replaces_a_wrong_list(hub, client, tag, listed):
    commit = hub.publish("acme/t-GGUF", files_named("t-Q2_K.gguf", "t-Q8_0.gguf", "t-Q4_K_M.gguf"))
    model = f"acme/t-GGUF@{commit}{tag}"
    wrong = {"sha": commit, "siblings": [{"rfilename": listed}]}
    hub.fail("GET", LISTING, body=json.dumps(wrong).encode())
    client.run("plan", model, status=1)
    assert client.pull(model) == client.pull(model, HF_HUB_OFFLINE="1")


def test_header_download_is_retried_and_ends_before_the_weights(hub, client, source_dir, hold):
    local = source_dir / "tests/data/models/gguf/llama/model.gguf"
    hub.publish(REPO, {"tiny-Q4_K_M.gguf": local.read_bytes() + bytes(4 << 20)})
    hub.fail("GET", "tiny-Q4_K_M.gguf", cut_after=1000)
    hub.fail("GET", "tiny-Q4_K_M.gguf", cut_after=1 << 20, hold=hold)
    ids = client.run("tokenize", f"{REPO}:Q4_K_M", "hello")
    assert ids == client.run("tokenize", local, "hello")
    assert "Recommended" in client.run("plan", f"{REPO}:Q4_K_M")  # Without its RoPE divisors.
    assert len(hub.downloads("tiny-Q4_K_M.gguf")) == 2


def test_header_that_is_not_gguf_is_not_kept(client, snapshot):
    client.run("tokenize", f"{REPO}:F16", "hello", status=1)
    assert "tiny-f16.gguf is not a GGUF file" in client.log
    assert list(contents(client.repo)) == [f".shoal/{snapshot.name}/files"]


def test_gguf_file_in_a_snapshot_does_not_hide_its_transformers_files(hub, client, real_files):
    hub.publish(REPO, real_files | files_named("tiny-Q8_0.gguf"))
    client.pull(f"{REPO}:Q8_0")
    assert "Recommended" in client.run("plan", REPO)
    assert client.run("tokenize", REPO, "hello").strip()


def test_header_longer_than_the_first_attempt_to_parse_it_arrives_whole(hub, client, shared_data):
    local = shared_data / "vocab" / "ggml-vocab-llama-spm.gguf"
    header = local.read_bytes()
    hub.publish(REPO, {"tiny.gguf": header + bytes(4 << 20)})
    assert client.run("tokenize", REPO, "hello") == client.run("tokenize", local, "hello")
    assert next(client.repo.rglob("tiny.gguf")).read_bytes() == header
