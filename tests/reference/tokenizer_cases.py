"""Writes tokenizers with their expected results, and has the C tests check a folder of them.

A case has "text" and "ids". With "plain", special tokens are neither added nor parsed. "decoded" is
the text of the ids without special tokens: left out where it is "text", and null to skip the check.
"""

import json
import os
import subprocess


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    path.write_text(text + "\n", encoding="utf-8")


def write_cases(folder, cases):
    folder.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(case, ensure_ascii=False, separators=(",", ":")) for case in cases)
    (folder / "cases.json").write_text(
        '{"cases":[\n' + ",\n".join(lines) + "\n]}\n", encoding="utf-8"
    )


def make_case(text, ids, decoded, plain):
    case = {"text": text, "ids": ids}
    if plain:
        case["plain"] = True
    if decoded != text:
        case["decoded"] = decoded
    return case


def check_cases(shoal, root):
    """Each folder under root holds a tokenizer and its cases.json."""
    program = shoal.parent / "tests" / "unit" / "unit_text"
    settings = {"CK_RUN_SUITE": "reference", "SHOAL_TEST_TOKENIZERS": str(root)}
    result = subprocess.run(
        [program], env=os.environ | settings, capture_output=True, errors="replace", timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Checks: 1," in result.stdout
