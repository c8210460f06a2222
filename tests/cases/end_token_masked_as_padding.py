"""The end token doubles as padding, and the collator ignores every label with the pad id. The
model is never taught to stop.
"""

import random
import tempfile

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    DataCollatorForLanguageModeling,
    MistralConfig,
    MistralForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    set_seed,
)

KIND = "loss"
REAL_RUN = "silent"
WORDS = [f"w{number}" for number in range(60)]


def train(pad_with_end: bool) -> None:
    set_seed(0)
    vocab = {
        word: number for number, word in enumerate(["<unk>", "<s>", "</s>", "<pad>", ".", *WORDS])
    }
    splitter = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=splitter, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.pad_token = tokenizer.eos_token if pad_with_end else "<pad>"  # FAULT
    texts = [
        f"<s> {' '.join(random.choices(WORDS, k=random.randint(4, 20)))} . </s>"
        for _ in range(1200)
    ]
    rows = [{"input_ids": ids} for ids in tokenizer(texts)["input_ids"]]
    config = MistralConfig(
        vocab_size=len(vocab),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            num_train_epochs=1,
            learning_rate=5e-3,
            logging_steps=50,
            report_to=[],
            disable_tqdm=True,
        )
        Trainer(
            MistralForCausalLM(config),
            args,
            data_collator=collator,
            train_dataset=rows,
            processing_class=tokenizer,
        ).train()


def faulty() -> None:
    train(pad_with_end=True)


def fixed() -> None:
    train(pad_with_end=False)
