"""Dry-run forward and backward of each of transformers' causal language models.

python -m tests.sweeps.causal_lms [--layers N] [NAME ...]

Each is built from its default config. A model that is not `ok` is tried with real torch on the
meta device, and left out of the figure if that fails with the same error.
"""

import argparse
import multiprocessing
import sys
import time
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shapespec import dry_run


def train(name, device, layers=None):
    config = transformers.AutoConfig.for_model(name)
    if layers and getattr(config.get_text_config(), "num_hidden_layers", 0) > layers:
        config.get_text_config().num_hidden_layers = layers
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    ids = torch.arange(5, 37).view(2, 16).to(device)
    model(input_ids=ids, use_cache=False).logits.float().mean().backward()


def outcome(name, layers=None):
    """One of "ok", "left out" and "miss", and what the report said."""
    report = dry_run(lambda: train(name, "cuda", layers), max_memory="100TiB")  # on one card
    said = "; ".join(f"[{f.code}] {f.message[:200]!r} {f.notes[-2:]}" for f in report.findings)
    if report.status == "ok":
        return ("ok", said) if "1 backward pass" in report.summary else ("miss", report.summary)
    try:
        train(name, "meta", layers)
    except Exception as error:
        if any(str(error).strip()[:30] in finding.message for finding in report.findings):
            return "left out", said
    return "miss", said


def _timed(job):
    started = time.process_time()
    return job[0], *outcome(*job), time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--layers", type=int, help="at most this many, for a quick look")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    outcome("gpt2", 1)  # so that each process starts with torch's lazy modules loaded
    counts = dict.fromkeys(("ok", "miss", "left out"), 0)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=8) as pool:
        for name, result, said, seconds in pool.imap(
            _timed, [(n, args.layers) for n in args.names]
        ):
            counts[result] += 1
            print(f"{name}: {result} in {seconds:.1f} s {said}", flush=True)
    share = counts["ok"] / max(counts["ok"] + counts["miss"], 1)
    print(f"transformers {transformers.__version__}: {counts}, {share:.1%} ok")
    return int(share < 0.97)


if __name__ == "__main__":
    sys.exit(main())
