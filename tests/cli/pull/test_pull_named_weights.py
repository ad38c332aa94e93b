"""One weights file of another name than model.safetensors, as old AutoGPTQ wrote it."""

import json

import pytest

from tests.cli.pull.client import REPO, WEIGHTS, contents

BASE = "gptq_model-4bit-128g"
OTHER = {"other.safetensors": b"not the weights"}


@pytest.mark.parametrize(
    ("base_name", "others"), [(None, {}), ("renamed", {}), ("../../out", {}), (BASE, OTHER)]
)
def test_it_is_pulled_copied_and_loaded(hub, client, source_dir, base_name, others):
    original = source_dir / "tests/data/models/quantised/gptq"
    files = {name: data for name, data in contents(original).items() if "reference" not in name}
    files[f"{BASE}.safetensors"] = files.pop(WEIGHTS)
    settings = json.loads(files.get("quantize_config.json", "{}"))
    files["quantize_config.json"] = json.dumps(
        settings | {"model_file_base_name": base_name}
    ).encode()
    hub.publish(REPO, files | others)
    copy = client.pull(REPO, "--to", "copy")
    assert contents(copy) == files

    for name, data in others.items():
        (copy / name).write_bytes(data)
    (client.home / "text").write_text("the quick brown fox jumps over the lazy dog")
    hub.requests.clear()
    scores = {
        json.loads(client.run("perplexity", model, "text", "--threads", "1", "--json"))[
            "perplexity"
        ]
        for model in (original, copy, REPO)
    }
    assert len(scores) == 1
    assert hub.requests == []
