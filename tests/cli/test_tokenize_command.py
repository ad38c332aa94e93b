"""`shoal tokenize`: its output, its options and its errors."""

import json
import shutil
import subprocess

import pytest


@pytest.fixture
def model(source_dir):
    return source_dir / "tests" / "data" / "tokenizers" / "llama3"


@pytest.fixture
def tokenize(shoal):
    def run(*arguments, stdin=b""):
        command = [shoal, "tokenize", *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, timeout=60)

    return run


def test_prints_the_reference_ids_with_and_without_special_tokens(tokenize, model):
    cases = json.loads((model / "cases.json").read_bytes())["cases"]
    cases = [case for case in cases if "<|eot_id|>" in case["text"]]
    assert len(cases) == 2
    for case in cases:
        result = tokenize(model, case["text"], *(["--no-special"] if case.get("plain") else []))
        assert (result.returncode, result.stderr) == (0, b"")
        assert result.stdout.decode() == " ".join(map(str, case["ids"])) + "\n"


@pytest.mark.parametrize(
    ("name", "wanted", "warns"),
    [("qwen", True, True), ("qwen", False, False), ("llama3", True, False)],
)
def test_warns_of_a_bos_that_only_the_config_wants(tokenize, model, tmp_path, name, wanted, warns):
    shutil.copy(model.parent / name / "tokenizer.json", tmp_path)
    without_config = tokenize(tmp_path, "text")
    config = {"add_bos_token": wanted, "bos_token": "<|endoftext|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    result = tokenize(tmp_path, "text")
    assert (result.returncode, result.stdout) == (0, without_config.stdout)
    assert (b"start prompts with <|endoftext|>" in result.stderr) == warns


def test_standard_input_reads_as_an_argument_does(tokenize, model):
    from_argument = tokenize(model, "--", "-5 °C\n")
    assert from_argument.returncode == 0
    assert tokenize(model, "-", stdin="-5 °C\n".encode()).stdout == from_argument.stdout


def test_empty_text_is_an_empty_line(tokenize, model):
    assert tokenize("--no-special", model, "").stdout == b"\n"


def test_invalid_utf8_fails_with_its_offset(tokenize, model):
    result = tokenize(model, "-", stdin=b"caf\xe9")
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"byte 0xE9 at offset 3" in result.stderr


def test_folder_without_a_tokenizer_fails(tokenize, tmp_path):
    result = tokenize(tmp_path, "text")
    assert result.returncode == 1
    assert b"has no tokenizer.json" in result.stderr


def test_missing_text_is_bad_usage(tokenize, model):
    result = tokenize(model)
    assert result.returncode == 2
    assert b"TEXT" in result.stderr
