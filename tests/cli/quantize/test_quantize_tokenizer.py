"""The tokenizer in a file of `shoal quantize` gives the ids of the folder's."""

import pytest

from tests.cli.quantize.tools import DATA_DIR, edit_json, tokenizer_cases

STYLES = sorted(path.name for path in (DATA_DIR / "tokenizers").iterdir())
EMBEDDED = b"tokenizer.huggingface.json"


def assert_same_ids(tools, folder, style):
    text = "".join(case["text"] for case in tokenizer_cases(style))
    for options in ([], ["--no-special"]):
        assert tools.tokenize(tools.out, text, *options) == tools.tokenize(folder, text, *options)


@pytest.mark.parametrize("style", STYLES)
def test_published_styles_fit_the_standard_keys(tools, style):
    folder = tools.with_tokenizer(style)
    assert "GGUF" not in tools.quantize(folder, "f16")["log"]
    assert EMBEDDED not in tools.out.read_bytes()
    assert_same_ids(tools, folder, style)


@pytest.mark.parametrize(
    ("style", "change", "warning"),
    [
        ("gpt2", lambda t: t.update(normalizer={"type": "Lowercase"}), "a step of its normalizer"),
        ("qwen", lambda t: t.update(normalizer={"type": "NFKC"}), "how it encodes"),
        ("llama2", lambda t: t["added_tokens"][2].update(rstrip=True), "the text around '</s>'"),
        (
            "smollm",
            lambda t: t["pre_tokenizer"]["pretokenizers"][0].update(individual_digits=False),
            "llama.cpp will refuse it",
        ),
    ],
)
def test_any_other_is_embedded_with_a_warning(tools, style, change, warning):
    folder = tools.with_tokenizer(style)
    edit_json(folder / "tokenizer.json", change)
    assert warning in tools.quantize(folder, "f16")["log"]
    assert EMBEDDED in tools.out.read_bytes()
    assert_same_ids(tools, folder, style)


def test_every_chat_template_is_kept_or_named(tools):
    folder = tools.with_tokenizer("gpt2")
    templates = [
        {"name": name, "template": f"{{# {name} #}}"} for name in ("default", "tool_use", "a b")
    ]
    edit_json(folder / "tokenizer_config.json", lambda c: c.update(chat_template=templates))
    assert "leaving out the chat template 'a b'" in tools.quantize(folder, "f16")["log"]
    string_of = b"\x08\0\0\0%c\0\0\0\0\0\0\0"
    content = tools.out.read_bytes()
    assert b"tokenizer.chat_template" + string_of % 13 + b"{# default #}" in content
    assert b"tokenizer.chat_template.tool_use" + string_of % 14 + b"{# tool_use #}" in content
