"""Stop strings and split characters, from a model built to say known tokens."""

import json
import struct

import numpy as np
import pytest
from grpc import StatusCode

from tests.cluster.harness import TINY, Server, answer, failure_of, merge, pb

# Byte-level BPE spells U+1F41F, which is F0 9F 90 9F, with these two pieces.
FISH_HEAD, FISH_TAIL = "ðŁ", "ĲŁ"
# Each token, and those that follow it, likeliest first.
SCRIPT = {
    "<letters>": ["xE"],
    "xE": ["ND"],
    "ND": [".y", "s!"],
    ".y": ["more"],
    "more": ["more"],
    "s!": ["<end>"],
    "<fish>": [FISH_HEAD],
    FISH_HEAD: [FISH_TAIL],
    FISH_TAIL: ["<end>"],
    "<overflow>": [],
    "<end>": [],
}
IDS = {token: 256 + index for index, token in enumerate(SCRIPT)}
HIDDEN = 32
VOCAB = 256 + len(SCRIPT)


def write_safetensors(path, tensors):
    header, data = {}, b""
    for name, tensor in tensors.items():
        offsets = [len(data), len(data) + tensor.size * 4]
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": offsets}
        data += tensor.astype("<f4").tobytes()
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    path.write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)


def scripted_tensors():
    """The one layer adds nothing, so the logits depend only on the last token."""
    embedding, head = np.zeros((VOCAB, HIDDEN)), np.zeros((VOCAB, HIDDEN))
    for axis, (token, followers) in enumerate(SCRIPT.items()):
        embedding[IDS[token], axis] = 1
        for rank, follower in enumerate(followers):
            head[IDS[follower], axis] = 2 - rank
    head[0, list(SCRIPT).index("<overflow>")] = 3e38
    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{name}.weight"] = np.ones(HIDDEN)
    for name in [f"self_attn.{part}" for part in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj.weight"] = np.zeros((HIDDEN, HIDDEN))
    return tensors


@pytest.fixture(scope="module")
def server(shoal, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    tokenizer = json.loads((TINY / "tokenizer.json").read_text(encoding="utf-8"))
    single_bytes = {token: id_ for token, id_ in tokenizer["model"]["vocab"].items() if id_ < 256}
    tokenizer["model"] |= {"vocab": single_bytes | IDS, "merges": []}
    tokenizer["added_tokens"] = []
    config = {
        "model_type": "llama",
        "vocab_size": VOCAB,
        "eos_token_id": IDS["<end>"],
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": 1024,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    write_safetensors(folder / "model.safetensors", scripted_tensors())
    with Server(shoal, folder) as server:
        yield server
        server.wait_until_idle()


def continue_from(server, token, **fields):
    """Streams, and checks that Complete agrees. Parsing fails on a chunk that is not UTF-8."""
    fields |= {"prompt_token_ids": [IDS[token]], "logprobs": True, "logits_digest": True}
    streamed = merge(server.generate(**fields))
    assert answer(streamed) == answer(server.complete(**fields))
    return streamed


def test_stop_string_across_tokens_cuts_everything_there(server):
    stopped = continue_from(server, "<letters>", stop=["END."])
    assert (stopped.text, stopped.finish_reason) == ("x", pb.FINISH_REASON_STOP)
    assert stopped.token_ids == [IDS["xE"], IDS["ND"], IDS[".y"]]
    assert stopped.usage.generated_tokens == 3
    counted = continue_from(server, "<letters>", max_tokens=3)
    assert counted.text == "xEND.y"
    assert (stopped.logits_digest, stopped.logprobs) == (counted.logits_digest, counted.logprobs)


def test_held_text_is_released_when_no_stop_follows(server):
    response = continue_from(server, "<letters>", stop=["END."], logit_bias={IDS[".y"]: -100})
    assert (response.text, response.finish_reason) == ("xENDs!", pb.FINISH_REASON_STOP)
    response = continue_from(server, "<letters>", stop=["END."], max_tokens=2)
    assert (response.text, response.finish_reason) == ("xEND", pb.FINISH_REASON_LENGTH)


def test_stop_token_adds_no_text(server):
    response = continue_from(server, "<letters>", stop_token_ids=[IDS["ND"]], ignore_eos=True)
    assert (response.text, response.token_ids) == ("xE", [IDS["xE"], IDS["ND"]])
    assert response.finish_reason == pb.FINISH_REASON_STOP


def test_character_split_over_tokens_arrives_whole(server):
    assert continue_from(server, "<fish>").text == "🐟"
    assert continue_from(server, "<fish>", max_tokens=1).text == "\ufffd"
    assert continue_from(server, "<fish>", stop=["🐟"]).text == ""


def test_infinite_logits_fail_only_their_request(server):
    held = server.hold(prompt="", prompt_token_ids=[IDS["more"]], max_tokens=1000).read_past(0)
    status, message = failure_of(lambda: server.complete(prompt_token_ids=[IDS["<overflow>"]]))
    assert status == StatusCode.INTERNAL and "not finite" in message
    assert held.finish().text == "more" * 1000
