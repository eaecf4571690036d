"""Tiny models with the files that Hugging Face keeps beside them."""

import json

import tokenizers

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{n}" for n in range(28))]


def write_json(path, **settings):
    path.write_text(json.dumps(settings))


def write_tokenizer(folder, **settings):
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", pad_token="<pad>", **settings)
