"""Downloads, the cache and `shoal pull`, against a hub on loopback."""

import json
import os
import pty
import random
import resource
import socket
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.cli.mock_hub import WAIT_S, MockHub, digest_of

REPO = "acme/tiny"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKEN = "hf_notARealToken"
TEXT_FILES = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b"{}\n",
    "chat_template.jinja": b"",
}
FILES = TEXT_FILES | {WEIGHTS: random.Random(1).randbytes(300_000)}
NO_WAIT = {"Retry-After": 0}


def sharded(*names):
    index = {"weight_map": {f"t{i}": name for i, name in enumerate(names * 2)}}
    return TEXT_FILES | {INDEX: json.dumps(index).encode()} | {n: n.encode() * 9 for n in names}


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def wait_until(condition):
    deadline = time.monotonic() + WAIT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Client:
    """Runs shoal with a home of its own, and none of the developer's settings."""

    def __init__(self, shoal, hub, home):
        self.shoal, self.home = shoal, home
        self.env = {name: value for name, value in os.environ.items() if "SAN_OPTIONS" in name}
        self.env |= {"HOME": str(home), "HF_ENDPOINT": hub.url}
        self.cache = home / ".cache/huggingface/hub"
        self.repo = self.cache / "models--acme--tiny"
        self.blob = self.repo / "blobs" / digest_of(WEIGHTS, FILES[WEIGHTS])
        self.partial = self.blob.with_suffix(".incomplete")

    def start(self, *args, stderr=subprocess.PIPE, preexec_fn=None, **env):
        return subprocess.Popen(
            [self.shoal, *args],
            env=self.env | env,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            preexec_fn=preexec_fn,  # noqa: PLW1509
        )

    def run(self, *args, status=0, **settings):
        process = self.start(*args, **settings)
        output, self.log = process.communicate(timeout=WAIT_S)
        assert process.returncode == status, self.log
        return output

    def pull(self, model=REPO, *args, **settings):
        return self.home / self.run("pull", model, *args, **settings).removesuffix("\n")

    def refusal(self, model=REPO, *args, **settings):
        assert self.run("pull", model, *args, status=1, **settings) == ""
        return self.log.splitlines()[-1]

    def has_received(self, size):
        return self.partial.exists() and self.partial.stat().st_size == size


@pytest.fixture
def hub():
    hub = MockHub()
    hub.publish(REPO, FILES)
    yield hub
    hub.close()


@pytest.fixture
def client(shoal, hub, tmp_path):
    return Client(shoal, hub, tmp_path)


@pytest.fixture
def hold():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def dead_url():
    """A port of ours on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def real_files(hub, source_dir):
    """Replaces the repository with a model that loads."""
    folder = source_dir / "tests/data/models/llama-linear"
    files = {name: data for name, data in contents(folder).items() if "reference" not in name}
    hub.publish(REPO, files)
    return files


# The cache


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
    assert contents(client.repo / ".no_exist") == {f"{commit}/generation_config.json": b""}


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


# Faults in transit


def test_resumes_for_as_long_as_each_attempt_gains(hub, client):
    hub.fail("GET", WEIGHTS, times=12, cut_after=20_000, headers=NO_WAIT)
    assert contents(client.pull()) == FILES
    ranges = [request.headers.get("Range") for request in hub.downloads(WEIGHTS)]
    assert ranges == [None] + [f"bytes={20_000 * n}-" for n in range(1, 13)]


def test_resumes_after_being_killed(hub, client, hold):
    hub.fail("GET", WEIGHTS, cut_after=100_000, hold=hold)
    with client.start("pull", REPO) as process:
        wait_until(lambda: client.has_received(100_000))
        process.kill()
    assert not client.blob.exists()
    assert contents(client.pull()) == FILES
    assert hub.downloads(WEIGHTS)[-1].headers["Range"] == "bytes=100000-"


@pytest.mark.parametrize(
    "fault",
    [
        {"ignore_range": True},
        {"status": 416},
        {"status": 403},
        {"headers": {"Content-Range": "bytes 7-299999/300000"}},
    ],
)
def test_survives_a_server_that_mishandles_a_resume(hub, client, fault):
    hub.fail("GET", WEIGHTS, cut_after=1000, headers=NO_WAIT)
    hub.fail("GET", WEIGHTS, **fault)
    assert contents(client.pull()) == FILES
    assert "checksum" not in client.log


@pytest.mark.parametrize("stale", [b"junk", FILES[WEIGHTS], FILES[WEIGHTS] + b"more"], ids=len)
def test_any_leftover_partial_file_ends_in_the_right_bytes(client, stale):
    client.partial.parent.mkdir(parents=True)
    client.partial.write_bytes(stale)
    assert contents(client.pull()) == FILES
    assert not client.partial.exists()


def test_stalled_download_is_dropped_and_resumed(hub, client, hold):
    hub.fail("GET", WEIGHTS, cut_after=5000, hold=hold)
    assert contents(client.pull(HF_HUB_DOWNLOAD_TIMEOUT="1")) == FILES
    assert "stalled" in client.log


def test_silent_hub_times_out(client):
    folder = client.pull()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert client.pull(HF_ENDPOINT=url, HF_HUB_ETAG_TIMEOUT="0.1") == folder
    assert "stalled" in client.log


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("status", [429, 500, 503])
def test_retries_a_busy_hub(hub, client, method, status):
    hub.fail(method, WEIGHTS, times=3, status=status, headers=NO_WAIT)
    assert contents(client.pull()) == FILES
    assert client.log.count(f"HTTP {status}") == 3


def test_back_off_grows_and_obeys_retry_after(hub, client):
    hub.fail("HEAD", WEIGHTS, times=2, status=503)
    hub.fail("HEAD", WEIGHTS, status=429, headers=NO_WAIT)
    client.pull()
    waits = [float(line.split()[-2]) for line in client.log.splitlines() if "again in" in line]
    assert 0 < waits[0] < waits[1]
    assert waits[2] == 0


def test_gives_up_on_a_hub_that_stays_down(hub, client):
    hub.fail("HEAD", "config.json", times=99, status=502, headers=NO_WAIT)
    assert "not in the cache, and the hub is unreachable" in client.refusal()
    assert len(hub.requests) == 5


@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
def test_wrong_content_is_fetched_again_and_never_published(hub, client, name):
    hub.fail("GET", name, times=3, body=FILES[name][::-1])
    assert f"{name} failed its checksum" in client.refusal()
    assert FILES[name][::-1] not in contents(client.cache).values()
    assert contents(client.pull()) == FILES


def test_file_longer_than_announced_is_refused(hub, client):
    hub.fail("GET", WEIGHTS, body=FILES[WEIGHTS] * 2)
    assert "longer than" in client.refusal()
    assert not client.partial.exists()


def test_size_need_not_be_announced(hub, client):
    hub.mirror = True
    hub.fail("HEAD", "tokenizer.json", headers={"Content-Length": None})
    assert contents(client.pull()) == FILES


def test_concurrent_pulls_download_once_and_show_progress(hub, client, hold):
    hub.fail("GET", WEIGHTS, cut_after=150_000, hold=hold)
    first = client.start("pull", REPO)
    wait_until(lambda: client.has_received(150_000))
    others = [client.start("pull", REPO) for _ in range(3)]
    for process in others:
        assert any("waiting for model.safetensors: 50%" in line for line in process.stderr)
    hold.set()
    for process in [first, *others]:
        assert contents(process.communicate(timeout=WAIT_S)[0].strip()) == FILES
    assert len(hub.downloads(WEIGHTS)) == 1


def test_terminal_gets_one_rewritten_line(hub, client, hold):
    hub.fail("GET", WEIGHTS, cut_after=150_000, hold=hold)
    first = client.start("pull", REPO)
    wait_until(lambda: client.has_received(150_000))
    screen, terminal = pty.openpty()
    second = client.start("pull", REPO, stderr=terminal)
    os.close(terminal)
    shown = b""
    while shown.count(b"\rwaiting for model.safetensors: 50%") < 2:
        shown += os.read(screen, 1024)
    hold.set()
    for process in (first, second):
        process.communicate(timeout=WAIT_S)
        assert process.returncode == 0
    os.close(screen)
    assert b"\n" not in shown.partition(b"\rwaiting for")[2]


# Disk


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def test_full_disk_is_named_and_loses_nothing(hub, client):
    assert "out of disk space" in client.refusal(preexec_fn=limit_file_size)
    assert contents(client.pull()) == FILES
    assert hub.downloads(WEIGHTS)[-1].headers["Range"] == "bytes=100000-"


@pytest.mark.parametrize(
    ("announced_size", "cause"), [(300_000, "needs 293.0 KiB"), (None, "No space left on device")]
)
def test_disk_that_really_fills_is_named_and_the_next_run_finishes(
    hub, client, small_disk, announced_size, cause
):
    hub.mirror = True
    hub.fail("HEAD", WEIGHTS, headers={"Content-Length": announced_size})
    script = '! "$0" pull $1 && mount -o remount,size=1m none "$2" && cat "$("$0" pull $1)/$3"'
    command = ["sh", "-c", script, client.shoal, REPO, client.cache, WEIGHTS]
    result = subprocess.run(
        small_disk(client.cache, "128k") + command,
        env=client.env | {"PATH": os.environ["PATH"]},
        capture_output=True,
        timeout=WAIT_S,
    )
    assert result.stdout == FILES[WEIGHTS], result.stderr
    assert b"out of disk space" in result.stderr
    assert cause.encode() in result.stderr
    assert ("Range" in hub.downloads(WEIGHTS)[-1].headers) == (announced_size is None)


def test_file_that_cannot_fit_is_refused_before_it_starts(hub, client):
    hub.fail("HEAD", WEIGHTS, headers={"X-Linked-Size": 2**62})
    assert "needs 4.0 EiB" in client.refusal()
    assert hub.downloads(WEIGHTS) == []


def test_unusable_cache_is_named(client):
    (client.home / "file").touch()
    assert "/file: Not a directory" in client.refusal(HF_HOME=str(client.home / "file"))


# Tokens, proxies and TLS


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("token", ["", "hf_someoneElse"])
def test_gated_model_names_its_licence_page(hub, client, mirror, token):
    hub.mirror, hub.gated[REPO] = mirror, TOKEN
    assert f"licence at https://huggingface.co/{REPO}" in client.refusal(HF_TOKEN=token)
    assert len(hub.requests) == 1


def test_token_goes_to_the_hub_alone_and_is_never_logged(hub, client):
    hub.gated[REPO] = TOKEN
    assert contents(client.pull(REPO, "--log-level=debug", HF_TOKEN=TOKEN)) == FILES
    sent = {(request.server, request.headers.get("Authorization")) for request in hub.requests}
    assert sent == {("hub", f"Bearer {TOKEN}"), ("cdn", None)}
    assert "GET" in client.log
    assert TOKEN not in client.log
    assert "?stored" not in client.log


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_token_file_is_read_however_it_was_saved(hub, client, encoding):
    hub.gated[REPO] = TOKEN
    client.cache.mkdir(parents=True)
    (client.cache.parent / "token").write_bytes(f"{TOKEN}\r\n".encode(encoding))
    assert contents(client.pull()) == FILES


def test_bad_tokens_are_explained_but_not_shown(hub, client):
    assert "HF_TOKEN must hold one token" in client.refusal(HF_TOKEN=f"{TOKEN}\nsecond: line")
    assert TOKEN not in client.log
    assert hub.requests == []
    hub.fail("HEAD", "config.json", status=401)
    assert "rejected your token" in client.refusal(HF_TOKEN=TOKEN)


def test_password_in_the_endpoint_is_not_shown(hub, client):
    endpoint = hub.url.replace("//", "//user:hunter2@") + "/"
    assert hub.url in client.refusal("acme/none", "--log-level=debug", HF_ENDPOINT=endpoint)
    assert "hunter2" not in client.log


def test_proxy_serves_other_hosts_but_never_loopback(hub, client):
    # The mock is the proxy, and answers itself: the name is never looked up.
    assert contents(client.pull(HF_ENDPOINT="http://hub.invalid", http_proxy=hub.url)) == FILES
    assert hub.requests[0].target.startswith("http://hub.invalid/")
    assert hub.downloads(WEIGHTS)[0].target.startswith("/")


def test_tls_is_verified_and_never_downgraded(client):
    key, certificate = client.home / "key.pem", client.home / "certificate.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=hub"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *names, "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    secure = MockHub(tls)
    secure.publish(REPO, FILES)
    client.env["HF_ENDPOINT"] = secure.url
    try:
        assert "cannot verify" in client.refusal()
        assert "not HTTPS" in client.refusal(SSL_CERT_FILE=str(certificate))
        secure.mirror = True
        assert contents(client.pull(CURL_CA_BUNDLE=str(certificate))) == FILES
    finally:
        secure.close()


# Bad names and bad repositories


@pytest.mark.parametrize(
    ("model", "mirror", "message"),
    [
        ("acme/none", False, "acme/none is not a folder here, nor a model at"),
        ("acme/none", True, "check the spelling"),
        (f"{REPO}@v9", False, "has no branch, tag or commit 'v9'"),
        (f"{REPO}@v9", True, "at 'v9'"),
    ],
)
def test_unknown_model_or_revision_leaves_no_trace(hub, client, model, mirror, message):
    hub.mirror = mirror
    assert message in client.refusal(model)
    assert not client.cache.exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("tiny.GGUF", "does not read GGUF"),
        ("./absent", "no folder ./absent"),
        ("file", "is a file"),
        ("", "neither a folder nor"),
        ("a/b/c", "neither a folder nor"),
        ("a/..", "neither a folder nor"),
        ("a--b/c", "neither a folder nor"),
        ("a/" + "b" * 97, "neither a folder nor"),
        (f"{REPO}@", "not a branch"),
        (f"{REPO}@../../x", "not a branch"),
    ],
)
def test_bad_model_is_refused_without_a_request(hub, client, model, message):
    (client.home / "file").touch()
    assert message in client.refusal(model)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "value"), [("HF_ENDPOINT", "hub.invalid"), ("HF_HUB_ETAG_TIMEOUT", "soon")]
)
def test_bad_setting_is_named(client, name, value):
    assert f"{name} must be" in client.refusal(**{name: value})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (TEXT_FILES | {"pytorch_model.bin": b"x"}, "has no safetensors weights"),
        ({"config.json": b"{}", WEIGHTS: b"x"}, "has no tokenizer.json"),
        ({"tiny.gguf": b"x"}, "has no config.json"),
        (TEXT_FILES | {INDEX: b"{\n,"}, "line 2: not valid JSON"),
        (TEXT_FILES | {INDEX: b"{}"}, '"weight_map" is missing'),
        (TEXT_FILES | {INDEX: b'{"weight_map": {"t": "a.safetensors"}}'}, "has no a.safetensors"),
        (sharded("../../../../out.safetensors"), "inside the model's folder"),
        (sharded("pytorch_model.bin"), "not in a .safetensors file"),
    ],
)
def test_unservable_repository_is_explained(hub, client, files, message):
    hub.publish(REPO, files)
    assert message in client.refusal()
    assert not [request for request in hub.requests if request.server == "cdn"]
    assert not (client.repo / "refs").exists()


@pytest.mark.parametrize("header", ["ETag", "X-Repo-Commit"])
@pytest.mark.parametrize("value", [None, "../" * 3 + "a" * 31])
def test_header_that_is_not_a_hash_never_becomes_a_path(hub, client, header, value):
    hub.mirror = True
    hub.fail("HEAD", "config.json", headers={header: value})
    assert header in client.refusal()
    assert contents(client.home) == {}


def test_redirect_loop_ends(hub, client):
    hub.renamed[REPO] = REPO
    assert "redirected more than 10 times" in client.refusal()


def test_servers_words_cannot_drive_the_terminal(hub, client):
    hub.fail("HEAD", "config.json", status=451, headers={"X-Error-Message": "no\x1b[2J"})
    assert "HTTP 451: no\\x1b[2J" in client.refusal()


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
