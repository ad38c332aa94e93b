"""Published vocabularies give their published ids."""

import base64
import json
import subprocess

import pytest
from gguf_vocabulary import USER_DEFINED, read_metadata, write_vocabulary
from tokenizer_cases import check_cases, make_case, write_cases, write_json
from tokenizer_styles import STYLES, document, merges_by_rank


def from_gguf(folder, name, style):
    metadata = read_metadata(folder / f"ggml-vocab-{name}.gguf")
    tokens, kinds = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    vocab = {token: i for i, token in enumerate(tokens) if kinds[i] != USER_DEFINED}
    added = [{"id": i, "content": token} for i, token in enumerate(tokens) if token not in vocab]
    merges = metadata.get("tokenizer.ggml.merges") or merges_by_rank(
        vocab, lambda token: -metadata["tokenizer.ggml.scores"][vocab[token]]
    )
    return document(style, vocab, merges) | {"added_tokens": added}


def from_llama3(folder, _name, style):
    vocab = json.loads((folder / "llama3.2" / "encoder.json").read_bytes())
    merges = (folder / "llama3.2" / "vocab.bpe").read_text(encoding="utf-8").splitlines()
    return document(style, vocab, merges)


def from_tiktoken(folder, _name, style):
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = (byte for byte in range(256) if byte not in printable)
    letters = {byte: 0x100 + i for i, byte in enumerate(others)}
    lines = (line.split() for line in (folder / "qwen.tiktoken").read_bytes().splitlines())
    vocab = {base64.b64decode(t).decode("latin-1").translate(letters): int(i) for t, i in lines}
    return document(style, vocab, merges_by_rank(vocab, vocab.get))


def published_cases(folder, name):
    texts = (folder / f"ggml-vocab-{name}.gguf.inp").read_bytes().decode()
    lines = (folder / f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
    cases = [
        make_case(text, [int(i) for i in line.split()], text, plain=True)
        for text, line in zip(texts.split("\n__ggml_vocab_test__\n")[:-1], lines, strict=True)
    ]
    assert len(cases) == 46
    return cases


def assert_tokenize_gives(shoal, model, cases):
    for case in cases:
        flags = ["--no-special"] if case.get("plain") else []
        result = subprocess.run(
            [shoal, "tokenize", *flags, model, "-"],
            input=case["text"].encode(),
            capture_output=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stderr
        assert [int(i) for i in result.stdout.split()] == case["ids"], case["text"]


@pytest.mark.parametrize(
    ("name", "style", "convert"),
    [
        ("llama-bpe", "llama3", from_llama3),
        ("qwen2", "qwen", from_tiktoken),
        ("llama-spm", "llama2", from_gguf),
        ("gpt-2", "gpt2", from_gguf),
        ("starcoder", "smollm", from_gguf),
        ("deepseek-coder", "deepseek-coder", from_gguf),
    ],
)
def test_real_vocabulary_passes_the_cases_of_llama_cpp(
    shoal, shared_data, tmp_path, name, style, convert
):
    folder = shared_data / "vocab"
    write_json(tmp_path / name / "tokenizer.json", convert(folder, name, STYLES[style]))
    write_cases(tmp_path / name, published_cases(folder, name))
    check_cases(shoal, tmp_path)


PUBLISHED_AS_GGUF = ["gpt-2", "llama-spm", "deepseek-coder", "deepseek-llm", "starcoder"]


@pytest.mark.parametrize(
    ("name", "command_cases"),
    [(name, 1) for name in PUBLISHED_AS_GGUF]
    + [
        pytest.param(name, 46, marks=pytest.mark.full)
        for name in [*PUBLISHED_AS_GGUF, "llama-bpe", "qwen2"]
    ],
)
def test_gguf_vocabulary_passes_the_cases_of_llama_cpp(
    shoal, shared_data, tmp_path, name, command_cases
):
    """The library takes every case. The command, which loads anew for each, takes the last few."""
    folder = shared_data / "vocab"
    cases = published_cases(folder, name)
    write_cases(tmp_path / name, cases)
    model = tmp_path / name / "vocabulary.gguf"
    if convert := {"llama-bpe": from_llama3, "qwen2": from_tiktoken}.get(name):
        write_vocabulary(model, convert(folder, name, STYLES["gpt2"]), name)
    else:
        model.symlink_to(folder / f"ggml-vocab-{name}.gguf")
    check_cases(shoal, tmp_path)
    assert_tokenize_gives(shoal, model, cases[-command_cases:])


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "rule"),
    [("openai-community/gpt2", "gpt-2"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm")],
)
def test_hub_tokenizer_as_gguf_gives_the_ids_of_transformers(
    shoal, source_dir, hub_model, tmp_path, model, rule
):
    document = json.loads((hub_model(model) / "tokenizer.json").read_bytes())
    write_vocabulary(tmp_path / rule / "vocabulary.gguf", document, rule)
    reference = source_dir / "tests" / "data" / "hub_tokenizers" / model / "cases.json"
    (tmp_path / rule / "cases.json").symlink_to(reference)
    check_cases(shoal, tmp_path)


@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_hub_tokenizer_gives_the_ids_of_transformers(shoal, source_dir, model):
    reference = source_dir / "tests" / "data" / "hub_tokenizers" / model / "cases.json"
    assert_tokenize_gives(shoal, model, json.loads(reference.read_bytes())["cases"])
