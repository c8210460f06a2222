"""Writing token datasets for tests and benchmarks."""

import shutil
import struct
from pathlib import Path

import numpy as np

SAMPLES = Path(__file__).parent / "samples"
_MEGATRON_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def copy_sample(name, folder):
    return Path(shutil.copytree(SAMPLES / name, folder / name))


def write_litdata(folder, documents, chunk_size, **options):
    """With the writer that `litdata.optimize` runs in each of its processes."""
    from litdata import TokensLoader
    from litdata.streaming import Cache

    folder.mkdir()
    cache = Cache(str(folder), chunk_size=chunk_size, item_loader=TokensLoader(), **options)
    for number, document in enumerate(documents):
        cache[number] = document
    cache.done()
    cache.merge()
    return folder


def write_megatron(prefix, documents, dtype):
    """Each document is a list of sequences. A test holds this to the real writer's bytes."""
    sequences = [np.asarray(sequence, dtype) for document in documents for sequence in document]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    bounds = np.cumsum([0, *map(len, documents)], dtype="<i8")
    header = struct.pack("<QBQQ", 1, _MEGATRON_CODES[dtype], len(lengths), len(bounds))
    tables = b"".join(table.tobytes() for table in (lengths, offsets, bounds))
    Path(f"{prefix}.idx").write_bytes(b"MMIDIDX\0\0" + header + tables)
    Path(f"{prefix}.bin").write_bytes(b"".join(sequence.tobytes() for sequence in sequences))
    return prefix


def write_llmc(path, tokens):
    header = np.zeros(256, "<i4")
    header[:3] = *((20240520, 1) if tokens.dtype == "uint16" else (20240801, 7)), len(tokens)
    path.write_bytes(header.tobytes() + tokens.tobytes())
    return path
