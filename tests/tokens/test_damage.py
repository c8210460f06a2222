"""Whatever is done to an index or a header, it reads as a dataset or raises one of our errors."""

import json
import struct
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shapespec import ShapeSpecError, spec_of
from shapespec.tokens import TokenBlocks, scan_tokens
from shapespec.tokens.corpus import SPEC_READERS
from tests.tokens.writers import copy_sample, write_llmc, write_megatron

TENSORS = {"w": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]}, "__metadata__": {}}

pieces = st.binary(max_size=8) | st.sampled_from(
    [b"\xff" * 8, b"\xff" * 4, bytes(4), b"-", b"9" * 30, b"(", b"[", b"'", b'"', b"\\", b"O", b"V"]
)
# Where, how many bytes go, and what comes in their place. None overwrites, keeping the size.
edits = st.lists(
    st.tuples(st.floats(0, 1), st.sampled_from([None, None, None, 0, 1, 10**6]), pieces),
    min_size=1,
    max_size=3,
)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from([".", "/", "..", "\ud800", "x" * 300, "index.json", "no_header_numpy:99"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


def safetensors_bytes(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(8)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("damage")
    tokens = np.arange(12, dtype="uint16")
    copy_sample("numpy_uint16", root)
    write_megatron(root / "megatron", [[tokens[:5]], [tokens[5:]]], "uint16")
    write_llmc(root / "llmc.bin", tokens)
    np.save(root / "a.npy", tokens)
    np.savez(root / "a.npz", ids=tokens)
    np.savez_compressed(root / "b.npz", ids=tokens)
    (root / "a.safetensors").write_bytes(safetensors_bytes(TENSORS))
    return root


@contextmanager
def replaced(path, data):
    original = path.read_bytes()
    path.write_bytes(data)
    try:
        yield
    finally:
        path.write_bytes(original)


def read_everything(path, root):
    try:
        if path.suffix in SPEC_READERS:
            SPEC_READERS[path.suffix](str(path))
        if path.suffix not in (".npz", ".safetensors"):
            dataset = path if path.parent == root else path.parent
            blocks = TokenBlocks(dataset, 5)
            assert all(spec_of(block) == blocks.spec for block in blocks)
            assert scan_tokens(dataset, 100).scanned >= 5 * len(blocks)
    except ShapeSpecError as error:
        assert str(root) in str(error)


@pytest.mark.parametrize(
    ("name", "header_bytes"),
    [
        ("numpy_uint16/index.json", 631),
        ("numpy_uint16/chunk-0-1.bin", 20),
        ("megatron.idx", 82),
        ("llmc.bin", 12),
        ("a.npy", 72),
        ("a.npz", 280),
        ("b.npz", 220),
        ("a.safetensors", 90),
    ],
)
@settings(max_examples=200)
@given(edits=edits)
def test_damaged_bytes(root, name, header_bytes, edits):
    data = bytearray((root / name).read_bytes())
    for place, removed, piece in edits:
        at = int(place * header_bytes)
        data[at : at + (len(piece) if removed is None else removed)] = piece
    with replaced(root / name, data):
        read_everything(root / name, root)


def slots(node):
    if isinstance(node, (dict, list)):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from slots(node[key])


@pytest.mark.parametrize("name", ["numpy_uint16/index.json", "a.safetensors"])
@settings(max_examples=300)
@given(data=st.data(), value=json_values, delete=st.booleans())
def test_damaged_json_values(root, name, data, value, delete):
    is_index = name.endswith(".json")
    tree = json.loads((root / name).read_text() if is_index else json.dumps(TENSORS))
    choices = list(slots(tree))
    node, key = choices[data.draw(st.integers(0, len(choices) - 1))]
    node[key] = value
    if delete and value is None:
        del node[key]
    with replaced(root / name, json.dumps(tree).encode() if is_index else safetensors_bytes(tree)):
        read_everything(root / name, root)
