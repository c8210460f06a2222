"""Ask of each of transformers' causal language models whether it reads the future.

python -m tests.sweeps.leaks [NAME ...]

A model with two layers makes one pass as it is. It is "causal" if a marked token reaches its own
prediction and the next one and no finding comes. Where it takes its mask from transformers' common
code, it makes a second pass with that mask shifted by one or, for every other model, removed.
"""

import argparse
import contextlib
import multiprocessing
import sys
import time
import warnings
from collections import Counter

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from transformers import masking_utils
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shapespec import dry_run
from shapespec.run.axes.marks import Dependence
from shapespec.run.axes.passes import ForwardPass
from shapespec.run.axes.safety import never_failing
from shapespec.run.kernel.session import current_session

CODES = {"future-leak", "mixed-samples", "scrambled-axes"}
LENGTH = 16


def reaches_the_next_position(forward):
    for target in forward.next_inputs:
        mark = (np.arange(LENGTH) == 5).astype(np.uint8)
        mark = mark.reshape((1, -1, 1) if target.time else (-1, 1, 1))
        node = target.comparison.node
        (mark,) = Dependence(forward.nodes).follow({target.entry: mark}, [node])
        if target.by_position(np.broadcast_to(mark, node.shape))[0, 5:7].all():
            return True
    return False


def job(name, reach, facts):
    config = transformers.AutoConfig.for_model(name)
    text = config.get_text_config()
    if (
        getattr(text, "num_hidden_layers", 0) > 2
        and len(set(getattr(text, "layer_types", None) or ())) < 2
    ):
        with contextlib.suppress(Exception):
            text.num_hidden_layers = 2
    text.is_decoder = True
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config).cuda().train()
    ids = torch.randint(5, 200, (2, LENGTH + 1)).cuda()
    session = current_session()
    session.events.on(ForwardPass, lambda f: facts.setdefault("sure", reaches_the_next_position(f)))

    def faulty_mask(batch, head, query, key):
        facts["planted"] = True
        return key <= query + reach

    for is_faulty in (False, True):
        if is_faulty:
            model.set_attn_implementation("eager")
            session.patches.set(masking_utils, "causal_mask_function", faulty_mask)
        logits = model(input_ids=ids[:, :-1], use_cache=False).logits
        F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten()).backward()
        facts[is_faulty] = [f for f in session.report.findings if f.code in CODES]


def outcome(task):
    started, facts = time.process_time(), {}
    name, reach = task
    dry_run(lambda: job(name, reach, facts), max_memory="100TiB", late=False, protect_files=False)
    if False not in facts:
        plain = "did not run"
    else:
        plain = "flagged" if facts[False] else "causal" if facts.get("sure") else "unsure"
    is_planted = facts.get("planted") and True in facts and not facts[False]
    faulty = ("found" if facts[True] else "missed") if is_planted else "not planted"
    said = [(finding.code, finding.message) for finding in facts.get(False, ())]
    return name, plain, faulty, said, time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    names = parser.parse_args().names
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    never_failing.raises = True
    outcome(("gpt2", 1))  # so that each process starts with torch's lazy modules loaded
    tasks, counts = [(name, (1, LENGTH)[n % 2]) for n, name in enumerate(names)], Counter()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=8) as pool:
        for name, plain, faulty, said, seconds in pool.imap(outcome, tasks):
            counts.update([plain, faulty])
            print(f"{name}: {plain}, {faulty} in {seconds:.1f} s {said or ''}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return int(counts["found"] < 9 * counts["missed"])


if __name__ == "__main__":
    sys.exit(main())
