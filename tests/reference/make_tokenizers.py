"""Trains a small tokenizer in each family's style, and records what transformers makes of the
corpus with it, and with the published GPT-2 and SmolLM2 tokenizers.

Run with tests/requirements-full.txt installed: python tests/reference/make_tokenizers.py
"""

import json
from collections import Counter
from pathlib import Path

from tokenizer_cases import make_case, write_cases, write_json
from tokenizer_corpus import CONTROL, TEXTS, TRAINING
from tokenizer_styles import MARK, STYLES, byte_level, document, metaspace, sequence
from tokenizers import AddedToken, Tokenizer, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

DATA = Path(__file__).resolve().parent.parent / "data"
HUB_MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]

# Each style's BOS, if it adds one, and its other special tokens, of which the first is EOS.
SPECIAL_TOKENS = {
    "gpt2": (None, ["<|endoftext|>"]),
    "smollm": (None, ["<|im_end|>", "<|im_start|>", "<|endoftext|>"]),
    "llama3": ("<|begin_of_text|>", ["<|eot_id|>"]),
    "qwen": (None, ["<|im_end|>", "<|im_start|>", "<|endoftext|>"]),
    "nemo": ("<s>", ["</s>", "[INST]", "[/INST]"]),
    "deepseek": ("<｜begin▁of▁sentence｜>", ["<｜end▁of▁sentence｜>", "<｜User｜>"]),
    "llama2": ("<s>", ["</s>", "<unk>"]),
    "mistral": ("<s>", ["</s>", "<unk>", "[INST]", "[/INST]"]),
}


def train(name):
    """The style's tokenizer, without added tokens or a post-processor."""
    style = STYLES[name]
    if style["model"].get("byte_fallback"):
        # As SentencePiece does, learn within words, and leave rare characters to the byte tokens.
        trainee = {**style, "normalizer": None, "pre_tokenizer": metaspace("always", splits=True)}
        reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        # The trainer would break ties between equally common characters at random.
        common = [c for c, _ in Counter("".join(TRAINING).replace(" ", MARK)).most_common(150)]
        options = {"special_tokens": reserved, "initial_alphabet": common, "limit_alphabet": 150}
    else:
        trainee = style
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer = Tokenizer.from_str(json.dumps(document(trainee, {}, [])))
    trainer = trainers.BpeTrainer(vocab_size=700, show_progress=False, **options)
    tokenizer.train_from_iterator(TRAINING, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    if style["model"].get("ignore_merges"):
        del model["merges"][-50:]  # Leaves tokens that only a whole-word look-up reaches.
    return Tokenizer.from_str(json.dumps(document(style, model["vocab"], model["merges"])))


def write_tokenizer(name, folder):
    tokenizer = train(name)
    bos, others = SPECIAL_TOKENS[name]
    tokenizer.add_special_tokens([bos, *others] if bos else others)
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    config = {"bos_token": bos, "eos_token": others[0], "clean_up_tokenization_spaces": False}
    if name == "qwen":
        # One token is in both files, and one in the config alone. tokenizer.json decides on BOS.
        tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
        token = {"content": "</think>", "normalized": False, "special": False}
        config["added_tokens_decoder"] = {
            **{i: t.__getstate__() for i, t in tokenizer.get_added_tokens_decoder().items()},
            tokenizer.get_vocab_size(): token,
        }
        config |= {"bos_token": "<|endoftext|>", "add_bos_token": True}

    content = json.loads(tokenizer.to_str())
    if name in ("gpt2", "llama2"):
        content["model"]["merges"] = [" ".join(pair) for pair in content["model"]["merges"]]
    if name == "llama3":
        content["post_processor"] = sequence("processors", byte_level(), content["post_processor"])
    write_json(folder / "tokenizer.json", content)
    write_json(folder / "tokenizer_config.json", config)


def reference_cases(model):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    for plain, texts in ((False, TEXTS), (True, CONTROL)):
        for text in texts:
            ids = tokenizer(
                text, add_special_tokens=not plain, split_special_tokens=plain
            ).input_ids
            decoded = tokenizer.decode(
                ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            yield make_case(text, ids, decoded, plain)


def main():
    for name in SPECIAL_TOKENS:
        folder = DATA / "tokenizers" / name
        write_tokenizer(name, folder)
        write_cases(folder, reference_cases(folder))
    for model in HUB_MODELS:
        write_cases(DATA / "hub_tokenizers" / model, reference_cases(model))


if __name__ == "__main__":
    main()
