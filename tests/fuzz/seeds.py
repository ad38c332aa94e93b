"""Writes the fuzzers' first inputs from the tiny files in tests/data, as targets.h describes them.

python3 tests/fuzz/seeds.py FOLDER makes FOLDER/TARGET/* and a dictionary, FOLDER/TARGET.dict."""

import json
import re
import struct
import sys
from pathlib import Path

SOURCE_DIR = Path(__file__).resolve().parents[2]
DATA = SOURCE_DIR / "tests" / "data"
TEXT = " It's 1234 étés,\r\n\n\t<s>日 🐟</s><|endoftext|>  ".encode()
PADDING_UNIT = 16 << 10
SOURCES = {
    "safetensors": "model/load/**/*.c",
    "gguf": "model/load/**/*.c",
    "tokenizer": "text/*.c",
    "gguf_tokenizer": "text/*.c",
}
NUMBERS = ["0", "-1", "31", "256", "65536", "2147483648", "4294967295", "1e38", "null", "[]", "{}"]


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def compact_file(path):
    return compact(json.loads(path.read_bytes())) if path.exists() else b""


def sketch(files):
    """Vectors of integers stay whole, since they hold shapes, groups and settings."""
    tensors = {}
    for content in map(Path.read_bytes, files):
        start = 8 + int.from_bytes(content[:8], "little")
        for name, entry in json.loads(content[8:start]).items():
            if name == "__metadata__":
                continue
            values = content[start:][slice(*entry["data_offsets"])]
            whole = (len(entry["shape"]) < 2 and entry["dtype"][0] in "IU") or "quant_map" in name
            tensors[name] = [
                entry["dtype"],
                entry["shape"],
                (values if whole else values[:4]).hex(),
            ]
    return compact(tensors)


def safetensors_seeds():
    for config in sorted(DATA.rglob("config.json")):
        if files := sorted(config.parent.glob("*.safetensors")):
            settings = json.loads(config.read_bytes())
            for apart in config.parent.glob("quant*_config.json"):  # The target has no such file.
                method = {"quant_method": "gptq" if "quantize" in apart.name else "awq"}
                settings.setdefault("quantization_config", method | json.loads(apart.read_bytes()))
            yield config.parent, compact(settings) + b"\0" + sketch(files)


def tokenizer_seeds():
    for folder in [*sorted(DATA.glob("tokenizers/*")), DATA / "models" / "llama3"]:
        files = [compact_file(folder / f"tokenizer{part}.json") for part in ("", "_config")]
        yield folder, b"\0".join([*files, TEXT])


def gguf_header(content):
    """Up to a little beyond the last tensor's name, which is where the weights begin."""
    names = list(re.finditer(rb"\0\0\0\0[a-z][a-z0-9_.]+\.(weight|bias)[\1-\4]\0\0\0", content))
    return content[: names[-1].end() + 512] if names else content


def padded_header(path):
    return bytes([path.stat().st_size // PADDING_UNIT + 1]) + gguf_header(path.read_bytes())


def gguf_seeds():
    for path in sorted(DATA.rglob("model.gguf")):
        yield path, padded_header(path)


def sentencepiece_header(path):
    """A GGUF file that has only the vocabulary of a tokenizer.json, with scores for its merges."""
    tokens = list(json.loads(path.read_bytes())["model"]["vocab"])
    kinds = {"<unk>": 2, "<s>": 3, "</s>": 3} | {f"<0x{byte:02X}>": 6 for byte in range(256)}

    def text(value):
        return struct.pack("<Q", len(value.encode())) + value.encode()

    def array(kind, items):
        return struct.pack("<IIQ", 9, kind, len(tokens)) + b"".join(items)

    values = {
        "model": struct.pack("<I", 8) + text("llama"),
        "bos_token_id": struct.pack("<II", 4, tokens.index("<s>")),
        "eos_token_id": struct.pack("<II", 4, tokens.index("</s>")),
        "tokens": array(8, map(text, tokens)),
        "scores": array(6, (struct.pack("<f", -rank) for rank in range(len(tokens)))),
        "token_type": array(5, (struct.pack("<i", kinds.get(token, 1)) for token in tokens)),
    }
    keys = b"".join(text(f"tokenizer.ggml.{key}") + value for key, value in values.items())
    return b"GGUF" + struct.pack("<IQQ", 3, 0, len(values)) + keys


def gguf_tokenizer_seeds():
    yield from gguf_seeds()
    source = DATA / "tokenizers" / "llama2" / "tokenizer.json"
    yield source.parent, b"\0" + sentencepiece_header(source)


def refused_seeds():
    """A safetensors file that is no sketch, and a part of a split GGUF file without the others."""
    header = compact({"a": {"dtype": "F16", "shape": [2, 2], "data_offsets": [0, 8]}})
    whole_file = len(header).to_bytes(8, "little") + header + bytes(8)
    yield "safetensors", compact_file(DATA / "models/llama/config.json") + b"\0" + whole_file
    yield "gguf", padded_header(min(DATA.rglob("*-00001-of-*.gguf")))


def dictionary(pattern):
    """The keys and names that the readers know are the words that their sources quote."""
    text = "".join(path.read_text() for path in SOURCE_DIR.glob(pattern))
    words = {*re.findall(r'"([\w.<>|-]{2,40})"', text, re.ASCII), *NUMBERS}
    return "".join(f'"{word}"\n' for word in sorted(words))


def main(folder):
    makers = (safetensors_seeds, gguf_seeds, tokenizer_seeds, gguf_tokenizer_seeds)
    for (target, sources), make in zip(SOURCES.items(), makers, strict=True):
        (folder / target).mkdir(parents=True, exist_ok=True)
        (folder / f"{target}.dict").write_text(dictionary(sources))
        for source, content in make():
            name = ("accepted", *source.relative_to(DATA).parts)
            (folder / target / "-".join(name)).write_bytes(content)
    for target, content in refused_seeds():
        (folder / target / "refused").write_bytes(content)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
