"""A small Llama, its tokenizer and some text, made without a download."""

import random

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

WORDS = ["<pad>", "</s>", "<unk>", *(f"w{number}" for number in range(125))]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=words, **special)


def model(vocab_size=128, **options):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=vocab_size, num_hidden_layers=2, pad_token_id=0, eos_token_id=1, **sizes
    )
    return AutoModelForCausalLM.from_config(config, **options)


def texts(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS[3:], k=rng.randint(4, 12))) + " " for _ in range(count)]
