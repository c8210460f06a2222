"""Dry runs beside real runs on this machine's NVIDIA GPU. CI has none, so pytest skips this folder.

python -m tests.gpu [--gpu h100] [rules] [attention] [dtypes] [memory]
"""

import argparse
import warnings
from importlib import import_module

TOPICS = ("rules", "attention", "dtypes", "memory")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gpu", default="h100", help="the name of this machine's card")
parser.add_argument("topics", nargs="*", default=TOPICS)
given = parser.parse_args()
warnings.simplefilter("ignore")
for topic in given.topics:
    print(f"== {topic}", flush=True)
    import_module(f"tests.gpu.{topic}").compare(given.gpu)
