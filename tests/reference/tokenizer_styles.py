"""The stages of tokenizer.json, as each family of models publishes them."""

MARK = "▁"

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"

LLAMA3_WORDS = CONTRACTIONS + "|" + LEAD + r"\p{L}+|\p{N}{1,3}|" + SYMBOLS + r"[\r\n]*|" + SPACES
QWEN_WORDS = LLAMA3_WORDS.replace("{1,3}", "")
NEMO_WORDS = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}|{SYMBOLS}[\r\n/]*|{SPACES}"
DEEPSEEK_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES
)


def sequence(key, *items):
    return {"type": "Sequence", key: list(items)}


def split(regex, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": invert}


def replace(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def byte_level(use_regex=True, add_prefix_space=False):
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def metaspace(prepend_scheme, splits=False):
    return {
        "type": "Metaspace",
        "replacement": MARK,
        "prepend_scheme": prepend_scheme,
        "split": splits,
    }


def byte_style(*steps, use_regex=False, normalizer=None, **model):
    return {
        "normalizer": normalizer,
        "pre_tokenizer": sequence("pretokenizers", *steps, byte_level(use_regex)),
        "decoder": byte_level(),
        "model": {"type": "BPE", **model},
    }


def sentencepiece_style(normalizer=None, pre_tokenizer=None):
    return {
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "decoder": sequence(
            "decoders",
            replace(MARK, " "),
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ),
        "model": {"type": "BPE", "unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
    }


DIGITS = {"type": "Digits", "individual_digits": True}

STYLES = {
    "gpt2": byte_style(use_regex=True),
    "smollm": byte_style(DIGITS, use_regex=True),
    "llama3": byte_style(split(LLAMA3_WORDS), ignore_merges=True),
    "qwen": byte_style(split(QWEN_WORDS), normalizer={"type": "NFC"}),
    "nemo": byte_style(split(NEMO_WORDS), ignore_merges=True),
    "deepseek": byte_style(
        split(r"\p{N}{1,3}"),
        split("[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"),
        split(DEEPSEEK_WORDS),
    ),
    "deepseek-coder": byte_style(
        split("[\r\n]"),
        split(r"\s?\p{L}+"),
        split(r"\s?\p{P}+"),
        split("[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"),
        DIGITS,
    ),
    "llama2": sentencepiece_style(
        normalizer=sequence("normalizers", {"type": "Prepend", "prepend": MARK}, replace(" ", MARK))
    ),
    "mistral": sentencepiece_style(pre_tokenizer=metaspace("first")),
}


def document(style, vocab, merges):
    """A whole tokenizer.json."""
    model = {**style["model"], "vocab": vocab, "merges": merges}
    return {"version": "1.0", "added_tokens": [], "post_processor": None, **style, "model": model}


def merges_by_rank(vocab, rank):
    """Every way to join two tokens into a third, ordered by the rank of the third."""
    return [
        [token[:cut], token[cut:]]
        for token in sorted(vocab, key=rank)
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
