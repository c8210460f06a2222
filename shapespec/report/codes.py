"""The stable code of each kind of finding."""

ERRORS = {
    "shape-mismatch": "an operation got shapes or strides that it rejects",
    "dtype-mismatch": "an operation got a dtype that it rejects",
    "device-mismatch": "an operation got a tensor on the wrong device",
    "index-range": "an index is outside an embedding, an axis or a loss's classes",
    "exception": "the code raised an error of its own, or exited with a failure",
    "collate": "samples can't be collated into a batch",
    "contract": "a value does not fit its declared spec",
    "lock-drift": "a batch spec differs from the lock file",
    "collective-mismatch": "ranks disagree on the count, order, shape or dtype of collectives",
    "unmatched-send": "a send has no receive, or a receive no send",
    "out-of-memory": "the peak on one device exceeds the card's memory, or --max-memory",
    "token-range": "a token file holds ids outside the vocabulary",
}

WARNINGS = {
    "loss-broadcast": "[B] meets [B, 1] in a loss, which then averages over all pairs",
    "extreme": "the job fails if a mask or a routing is extreme, as when nothing is selected",
    "float-mask": "a 0/1 float mask is added to attention scores, so it hides nothing",
    "transposed-list": "the default collate transposed a list field",
    "label-shift": "next-token labels are shifted twice or not at all",
    "future-leak": "a prediction depends on the later input that is its label",
    "mixed-samples": "one sample's result depends on another sample",
    "scrambled-axes": "a reshape stands for a transpose, or merged axes meet in different orders",
    "token-width": "token ids look read with the wrong integer width",
    "unconfirmed": "an error came that may be due to what the run skipped",
    "no-step": "the job builds an optimizer and never steps it",
    "empty-epoch": "a loader yields no batch",
    "exhausted-iterator": "a later epoch reads an iterator that is used up",
    "loader-mismatch": "the training and evaluation loaders disagree",
    "workers-rebuilt": "a loader with persistent workers is rebuilt every epoch",
    "memory-growth": "memory or open files pile up in a loop until they run out",
    "untrained-weights": "weights get gradients that no optimizer applies",
    "dropped-update": "a step's new weights or optimizer state never reach the next step",
    "cut-gradient": "an optimizer's weights take part in the loss and get no gradient",
    "stale-gradients": "gradients are never cleared",
    "lost-gradients": "gradients are cleared before a step has used them",
    "misplaced-clip": "gradients are clipped after the step, or while they are scaled",
    "idle-scheduler": "a scheduler is never stepped",
    "zero-learning-rate": "the learning rate stays at zero",
    "eval-mode-training": "a model is trained in evaluation mode",
    "train-mode-eval": "validation updates a model's statistics",
    "loss-input": "a loss gets the wrong kind of scores",
    "ignored-labels": "every label is ignored, batch after batch",
    "same-order": "every epoch has the same order although the loader shuffles",
    "same-samples": "ranks or workers read the same samples",
    "same-augmentation": "ranks or workers draw the same augmentations",
    "same-seed": "one random key or seed serves every step",
    "replica-drift": "copies of a weight on several ranks drift apart",
    "recompile": "a jitted function compiles again and again",
    "emulated-dtype": "the card has no bfloat16, so matrix products in it are emulated",
    "no-kernel-image": "the installed CUDA build of torch has no code for the card",
    "narrowed-dtype": "JAX narrows 64-bit input to 32 bits",
    "rank-batch-keys": "ranks disagree on a batch's keys",
    "no-blocks": "a token dataset has no block of the given size",
    "dropped-tokens": "the block size drops a large share of the tokens",
    "token-cast": "the stored dtype needs a cast before an embedding",
    "vocab-dtype": "the vocabulary does not fit the stored dtype",
}

# Reasons why there is no verdict. They have the severity "warning" and can't be silenced.
INCONCLUSIVE = {
    "unknown-value": "a shape or an error depends on a value that is not known",
    "unsupported": "the code calls something that has no shape rule",
    "missing-data": "the job needs a file that only its own machine has",
    "held-back": "the job needs the answer to something that a dry run does not send",
    "cut-short": "an error may come from a stopped child process or a skipped save",
    "timeout": "the run did not end within --timeout",
    "interrupted": "Ctrl-C or another signal ended the run",
    "crashed": "a process died without a report, as by a segfault or for want of memory",
    "nothing-checked": "there was nothing to check",
}

# These errors are warnings where the fault is not certain, or raises nothing.
SILENCEABLE = frozenset({*WARNINGS, "collate", "index-range", "out-of-memory"})

CODES = ERRORS | WARNINGS | INCONCLUSIVE
