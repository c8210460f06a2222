import gzip
import io
import json
import lzma
import struct

import numpy as np
import pytest
import torch
from numpy.lib import format as npy_format

from shapespec import ShapeSpecError, spec_of
from shapespec.tokens import TokenBlocks
from shapespec.tokens.corpus import read_corpus
from shapespec.tokens.formats import npy, npz, safetensors
from tests.tokens.writers import SAMPLES, write_llmc, write_megatron

DOCUMENTS = [[range(1, 6), range(6, 9)], [range(9, 20)], [[], range(20, 31)]]


def flat(blocks):
    return np.concatenate(list(blocks)).tolist()


@pytest.mark.parametrize("name", ["uint16", "uint16.bin", "uint16.idx", "uint*", "int32_*"])
def test_what_megatron_wrote(name):
    blocks = TokenBlocks(SAMPLES / "megatron" / name, 7)
    assert flat(blocks) == list(range(1, 29))
    assert blocks[0].dtype == ("int32" if name == "int32_*" else "uint16")
    assert [shard.documents for shard in read_corpus(SAMPLES / "megatron" / name)] == [3]


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_our_test_writer_gives_megatrons_bytes(tmp_path, suffix):
    ours = write_megatron(tmp_path / "x", DOCUMENTS, "uint16").with_suffix(suffix)
    assert ours.read_bytes() == (SAMPLES / f"megatron/uint16{suffix}").read_bytes()


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "int64", "uint16"])
def test_megatron_dtypes_in_a_folder(tmp_path, dtype, monkeypatch):
    monkeypatch.setattr("shapespec.tokens.formats.megatron._WINDOW", 2)
    write_megatron(tmp_path / "text.v1_document", DOCUMENTS, dtype)
    for cache in ("text_train_indexmap_9ns_doc_idx", "0a1b-GPTDataset-train-shuffle_index"):
        np.save(tmp_path / cache, np.arange(20, dtype="int32"))
    blocks = TokenBlocks(tmp_path, 10)
    assert (flat(blocks), blocks.spec.dtype) == (list(range(1, 31)), dtype)


@pytest.mark.parametrize(
    ("at", "patch", "words"),
    [
        (0, b"TNTIDX", "not a Megatron index"),
        (9, b"\2", "version 2"),
        (17, b"\x63", "unknown dtype code 99"),
        (17, b"\7", "float32"),
        (17, b"\4", "sequence 1 begins at byte 10"),
        (18, b"\xff" * 8, "cut short"),
        (26, b"\xff" * 8, "cut short"),
        (34, b"\xff" * 4, "sequence 0 has the length -1"),
    ],
)
def test_a_damaged_megatron_index(tmp_path, at, patch, words):
    with write_megatron(tmp_path / "x", DOCUMENTS, "uint16").with_suffix(".idx").open("r+b") as f:
        f.seek(at)
        f.write(patch)
    with pytest.raises(ShapeSpecError, match=rf"x\.idx: .*{words}"):
        TokenBlocks(tmp_path / "x.bin", 2)


def test_megatron_data_that_is_cut_or_missing(tmp_path):
    data = write_megatron(tmp_path / "x", DOCUMENTS, "uint16").with_suffix(".bin")
    data.write_bytes(data.read_bytes()[:-2])
    with pytest.raises(ShapeSpecError, match=r"x\.bin: is cut short: it has 58 .* x\.idx says 60"):
        TokenBlocks(tmp_path, 2)
    data.unlink()
    with pytest.raises(ShapeSpecError, match=r"x\.bin: the file is missing"):
        TokenBlocks(tmp_path, 2)


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_an_llmc_header_is_not_read_as_tokens(tmp_path, dtype):
    path = write_llmc(tmp_path / "fineweb.bin", np.arange(6, dtype=dtype))
    assert flat(TokenBlocks(path, 3)) == flat(TokenBlocks(path, 3, dtype=dtype)) == list(range(6))
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ShapeSpecError, match="cut short"):
        TokenBlocks(path, 3)


def checkpoint():
    torch.save({}, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "dtype", "words"),
    [
        ("t.bin", bytes(8), None, "does not record its dtype"),
        ("t.bin", bytes(6), "uint32", "not a whole number of uint32"),
        ("t.bin", bytes(8), "float32", "token ids are integers"),
        ("t.bin", gzip.compress(bytes(8), mtime=0), "uint8", "gzip"),
        ("t.bin", lzma.compress(bytes(8)), "uint8", "xz"),
        ("t.bin", checkpoint(), "uint8", "checkpoint"),
        ("t.bin", b"version https://git-lfs.github.com/spec/v1\n", "uint8", "Git LFS"),
        ("t.jsonl", b"{}", "uint8", "not a token file"),
        ("t.npy", bytes(8), None, "no .npy header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_raw_tokens(tmp_path, name, data, dtype, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ShapeSpecError, match=words):
        TokenBlocks(tmp_path / name, 2, dtype=dtype)


@pytest.mark.parametrize("name", ["written_by_memmap.npy", "shard.ds", "tokens"])
def test_raw_tokens_under_other_names(tmp_path, name):
    np.arange(4, dtype="uint32").tofile(tmp_path / name)
    assert flat(TokenBlocks(tmp_path / name, 2, dtype="uint32")) == [0, 1, 2, 3]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize(("shape", "dtype"), [((12,), "int64"), ((3, 4), "uint8"), ((12,), ">u4")])
@pytest.mark.parametrize("name", ["t.npy", "t.bin"])
def test_npy_tokens(tmp_path, version, shape, dtype, name):
    with (tmp_path / name).open("wb") as file:
        npy_format.write_array(file, np.arange(12).astype(dtype).reshape(shape), version)
    blocks = TokenBlocks(tmp_path, 4)
    assert (flat(blocks), blocks[0].dtype) == (list(range(12)), dtype)


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.zeros(4), "float64"),
        (np.zeros(4, bool), "bool"),
        (np.array([[1], [1, 2]], object), "object"),
        (np.array(3), "one axis"),
        (np.zeros((2, 2, 2), int), "one axis"),
        (np.zeros((2, 3), int).T, "Fortran"),
    ],
)
def test_npy_that_is_not_tokens_still_has_a_spec(tmp_path, array, words):
    np.save(path := tmp_path / "t.npy", array)
    with pytest.raises(ShapeSpecError, match=rf"t\.npy: .*{words}"):
        TokenBlocks(path, 2)
    assert npy.read_specs(str(path)) == {"": spec_of(array)}


@pytest.mark.parametrize("shape", [(10**15,), (-4,), (-2, -2), (2**62,) * 60, (10**99,)])
def test_an_absurd_npy_shape(tmp_path, shape):
    with (tmp_path / "t.npy").open("wb") as file:
        header = {"descr": "<u2", "fortran_order": False, "shape": shape}
        npy_format.write_array_header_1_0(file, header)
        file.write(bytes(8))
    with pytest.raises(ShapeSpecError, match=r"t\.npy: .*header"):
        TokenBlocks(tmp_path, 2)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_specs(tmp_path, save):
    arrays = {"ids": np.zeros((2, 3), "int32"), "pickled": np.array([{}]), "name": np.array("abc")}
    save(tmp_path / "a.npz", **arrays)
    assert npz.read_specs(str(tmp_path / "a.npz")) == spec_of(arrays)


def test_safetensors_specs(tmp_path):
    writer = pytest.importorskip("safetensors.torch")
    names = ["bool", "uint8", "uint16", "int64", "float16", "bfloat16", "float64", "float8_e4m3fn"]
    tensors = {name: torch.zeros(2, 3, dtype=getattr(torch, name)) for name in names}
    tensors |= {"scalar": torch.tensor(1.0), "empty": torch.zeros(0, 3)}
    writer.save_file(tensors, path := tmp_path / "m.safetensors", metadata={"format": "pt"})
    assert safetensors.read_specs(str(path)) == spec_of(tensors)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ShapeSpecError, match="cut short"):
        safetensors.read_specs(str(path))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dtype": "F31"}, "unknown dtype"),
        ({"shape": [3]}, r"a float32\[3\], 8 bytes"),
        ({"shape": ["B"]}, "lacks a valid"),
        ({"data_offsets": [4, 12]}, "begins 'w' at 4"),
    ],
)
def test_a_damaged_safetensors_header(tmp_path, change, words):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | change})
    (tmp_path / "m").write_bytes(struct.pack("<Q", len(header)) + header.encode() + bytes(8))
    with pytest.raises(ShapeSpecError, match=words):
        safetensors.read_specs(str(tmp_path / "m"))
