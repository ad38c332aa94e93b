"""Published vocabularies give their published ids."""

import base64
import json
import struct
import subprocess

import pytest
from tokenizer_cases import check_cases, make_case, write_cases, write_json
from tokenizer_styles import STYLES, document, merges_by_rank

GGUF_SCALARS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
GGUF_STRING = 8
GGUF_USER_DEFINED = 4  # A kind of token.


def read_gguf_metadata(path):
    with path.open("rb") as file:

        def scalar(code):
            return struct.unpack("<" + code, file.read(struct.calcsize(code)))[0]

        def value(kind):
            if kind in GGUF_SCALARS:
                return scalar(GGUF_SCALARS[kind])
            if kind == GGUF_STRING:
                return file.read(scalar("Q")).decode()
            item_kind = scalar("I")
            return [value(item_kind) for _ in range(scalar("Q"))]

        file.seek(16)  # Past the magic, the version and the number of tensors.
        return {value(GGUF_STRING): value(scalar("I")) for _ in range(scalar("Q"))}


def from_gguf(folder, name, style):
    metadata = read_gguf_metadata(folder / f"ggml-vocab-{name}.gguf")
    tokens, kinds = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    vocab = {token: i for i, token in enumerate(tokens) if kinds[i] != GGUF_USER_DEFINED}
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
    texts = (folder / f"ggml-vocab-{name}.gguf.inp").read_bytes().decode()
    lines = (folder / f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
    cases = [
        make_case(text, [int(i) for i in line.split()], text, plain=True)
        for text, line in zip(texts.split("\n__ggml_vocab_test__\n")[:-1], lines, strict=True)
    ]
    assert len(cases) == 46
    write_json(tmp_path / name / "tokenizer.json", convert(folder, name, STYLES[style]))
    write_cases(tmp_path / name, cases)
    check_cases(shoal, tmp_path)


@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_hub_tokenizer_gives_the_ids_of_transformers(shoal, source_dir, model):
    reference = source_dir / "tests" / "data" / "hub_tokenizers" / model / "cases.json"
    for case in json.loads(reference.read_bytes())["cases"]:
        flags = ["--no-special"] if case.get("plain") else []
        result = subprocess.run(
            [shoal, "tokenize", *flags, model, "-"],
            input=case["text"].encode(),
            capture_output=True,
            timeout=300,
        )
        assert result.returncode == 0, result.stderr
        assert [int(i) for i in result.stdout.split()] == case["ids"], case["text"]
