"""Reads and writes GGUF files that hold metadata alone."""

import struct

SCALARS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9
KINDS = {int: 5, float: 6, bool: 7, str: STRING, list: ARRAY}
NORMAL, CONTROL, USER_DEFINED = 1, 3, 4  # Types of token.


def read_metadata(path):
    with path.open("rb") as file:

        def scalar(code):
            return struct.unpack("<" + code, file.read(struct.calcsize(code)))[0]

        def value(kind):
            if kind in SCALARS:
                return scalar(SCALARS[kind])
            if kind == STRING:
                return file.read(scalar("Q")).decode()
            item_kind = scalar("I")
            return [value(item_kind) for _ in range(scalar("Q"))]

        file.seek(16)  # Past the magic, the version and the number of tensors.
        return {value(STRING): value(scalar("I")) for _ in range(scalar("Q"))}


def encode(value):
    if isinstance(value, str):
        data = value.encode()
        return struct.pack("<Q", len(data)) + data
    if isinstance(value, list):
        return struct.pack("<IQ", KINDS[type(value[0])], len(value)) + b"".join(map(encode, value))
    return struct.pack("<" + SCALARS[KINDS[type(value)]], value)


def write_vocabulary(path, document, rule):
    """The keys that describe a byte-level tokenizer.json, whose splitting rule has that name."""
    tokens = {i: (token, NORMAL) for token, i in document["model"]["vocab"].items()}
    for added in document["added_tokens"]:
        tokens[added["id"]] = added["content"], CONTROL if added["special"] else USER_DEFINED
    merges = document["model"]["merges"]
    metadata = {
        "model": "gpt2",
        "pre": rule,
        "tokens": [tokens[i][0] for i in range(len(tokens))],
        "token_type": [tokens[i][1] for i in range(len(tokens))],
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
    }
    entries = (
        encode("tokenizer.ggml." + key) + struct.pack("<I", KINDS[type(value)]) + encode(value)
        for key, value in metadata.items()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, len(metadata)) + b"".join(entries))
