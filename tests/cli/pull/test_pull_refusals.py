"""Tokens, proxies and TLS, and names and repositories that are refused."""

import ssl
import subprocess

import pytest

from tests.cli.mock_hub import MockHub
from tests.cli.pull.client import FILES, INDEX, REPO, TEXT_FILES, TOKEN, WEIGHTS, contents, sharded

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
        ("tiny.GGUF", "no file tiny.GGUF"),
        ("./absent", "no folder ./absent"),
        ("file", "is a file"),
        ("", "neither a folder nor"),
        ("a/b/c", "neither a folder nor"),
        ("a/..", "neither a folder nor"),
        ("a--b/c", "neither a folder nor"),
        ("a/" + "b" * 97, "neither a folder nor"),
        (f"{REPO}:", "not a GGUF model's tag"),
        (f"{REPO}:../x", "not a GGUF model's tag"),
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
        (
            TEXT_FILES | {"a.safetensors": b"x", "b.safetensors": b"y"},
            "or just one other such file",
        ),
        ({"config.json": b"{}", WEIGHTS: b"x"}, "has no tokenizer.json"),
        ({"mmproj.gguf": b"x"}, "has no config.json"),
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
