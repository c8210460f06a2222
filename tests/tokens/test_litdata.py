import json
import struct

import numpy as np
import pytest
import torch

from shapespec import ShapeSpecError, spec_of
from shapespec.tokens import TokenBlocks
from tests.tokens.writers import SAMPLES, copy_sample, write_litdata

SIGNED = ["int8", "int16", "int32", "int64"]
STORED = [
    *((np.asarray, name) for name in [*SIGNED, "uint8", "uint16", "uint32", "uint64"]),
    *((torch.from_numpy, name) for name in [*SIGNED, "uint8", "uint16"]),
]


@pytest.fixture
def folder(tmp_path):
    return copy_sample("numpy_uint16", tmp_path)


def edit_index(folder, edit):
    index = json.loads((folder / "index.json").read_text())
    edit(index)
    (folder / "index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(("convert", "dtype"), STORED)
def test_blocks_equal_real_litdatas(tmp_path, convert, dtype):
    litdata = pytest.importorskip("litdata")
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    documents = [
        convert(rng.integers(limits.min, limits.max, size, dtype, endpoint=True))
        for size in rng.integers(1, 60, 30)
    ]
    folder = write_litdata(tmp_path / "data", documents, chunk_size=150)
    for block_size in (7, 64, 130):
        theirs = litdata.StreamingDataset(str(folder), item_loader=litdata.TokensLoader(block_size))
        ours = TokenBlocks(folder, block_size)
        assert len(ours) == len(theirs) > 0
        for block, expected in zip(ours, theirs, strict=True):
            assert (type(block), block.dtype) == (type(expected), expected.dtype)
            assert block.tolist() == expected.tolist()
        assert ours.spec == spec_of(theirs[0])


@pytest.mark.parametrize(
    ("documents", "options", "words"),
    [
        ([np.ones(9, "u2")], {"compression": "zstd", "compression_level": "chunk"}, "compressed"),
        ([np.ones(9, "float32")], {}, "not an integer dtype"),
        ([torch.ones(9, dtype=torch.bool)], {}, "not an integer dtype"),
        ([np.ones((3, 3), "int32")], {}, "not 1-D arrays"),
    ],
)
def test_what_real_litdata_writes_but_is_not_tokens(tmp_path, documents, options, words):
    pytest.importorskip("litdata")
    if options:
        pytest.importorskip("zstd")
    folder = write_litdata(tmp_path / "data", documents, chunk_size=100, **options)
    with pytest.raises(ShapeSpecError, match=words):
        TokenBlocks(folder, 2)


def test_the_samples():
    arrays, tensors = (TokenBlocks(SAMPLES / n, 100) for n in ("numpy_uint16", "torch_int32"))
    assert (arrays[0].dtype, tensors[0].dtype) == (np.uint16, torch.int32)
    for blocks in (arrays, tensors):
        assert [int(block[0]) for block in blocks] == [0, 3000, 6000]
        assert blocks[0][48:52].tolist() == [48, 49, 1000, 1001]
    assert len(TokenBlocks(SAMPLES / "numpy_uint16", 200)) == 0


@pytest.mark.parametrize("spelling", ["index.json", "*", "../numpy_*", "../**", "../*/index.json"])
def test_ways_to_name_the_folder(folder, spelling):
    assert len(TokenBlocks(folder / spelling, 100)) == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_by_an_editor(folder, encoding):
    text = json.dumps(json.loads((folder / "index.json").read_text()), indent=2)
    (folder / "index.json").write_text(text, encoding, newline="\r\n")
    assert len(TokenBlocks(folder, 100)) == 3


def test_a_folder_of_links_as_in_a_download_cache(tmp_path):
    for file in (SAMPLES / "numpy_uint16").iterdir():
        (tmp_path / file.name).symlink_to(file)
    assert TokenBlocks(tmp_path, 100)[1][0] == 3000


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        ("mixed_dtypes", r"chunk-0-1\.bin.*mixed dtypes"),
        ("records", r"index\.json: is not a token dataset"),
        ("written_without_tokens_loader", r"index\.json.*TokensLoader"),
        ("numpy_uint16/chunk-0-0.bin", "is a litdata chunk; give its folder"),
    ],
)
def test_samples_that_are_refused(sample, words):
    with pytest.raises(ShapeSpecError, match=words):
        TokenBlocks(SAMPLES / sample, 10, dtype="uint16")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-2], "is cut short"),
        (lambda data: b"", "is cut short"),
        (lambda data: data + b"\0\0", "is too long"),
        (lambda data: struct.pack("<I", 2**32 - 1) + data[4:], "counts 4,294,967,295 documents"),
        (lambda data: data[:4] + bytes(4) + data[8:], "puts the tokens at bytes 0 to"),
    ],
)
def test_a_damaged_chunk(folder, damage, words):
    chunk = folder / "chunk-0-1.bin"
    chunk.write_bytes(damage(chunk.read_bytes()))
    with pytest.raises(ShapeSpecError, match=rf"chunk-0-1\.bin: .*{words}"):
        TokenBlocks(folder, 10)


@pytest.mark.parametrize(
    ("name", "words"), [("chunk-0-2.bin", "is missing"), ("index.json", "must hold index.json")]
)
def test_a_missing_file(folder, name, words):
    (folder / name).unlink()
    with pytest.raises(ShapeSpecError, match=words):
        TokenBlocks(folder, 10, dtype="uint16")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"filename": "../chunk-0-1.bin"}, "outside the folder"),
        ({"filename": "a/../../chunk-0-1.bin"}, "outside the folder"),
        ({"filename": "..\\chunk-0-1.bin"}, "outside the folder"),
        ({"filename": "C:chunk-0-1.bin"}, "outside the folder"),
        ({"filename": str(SAMPLES / "numpy_uint16/chunk-0-1.bin")}, "outside the folder"),
        ({"filename": "a\0"}, "no usable file name"),
        ({"dim": 10**15}, "the index is wrong"),
        ({"dim": None}, "no token count"),
        ({"dim": -1}, "should be a count"),
        ({"dim": "175"}, "should be a count"),
        ({"chunk_size": 4}, "counts 3 documents, but index.json says 4"),
        ({"chunk_bytes": 10**12}, "cut short"),
    ],
)
def test_an_index_that_disagrees(folder, change, words):
    edit_index(folder, lambda index: index["chunks"][1].update(change))
    with pytest.raises(ShapeSpecError, match=words):
        TokenBlocks(folder, 10)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda index: index["config"].update(compression="zstd"), "compressed"),
        (lambda index: index["config"].update(encryption={"level": "chunk"}), "encrypted"),
        (lambda index: index["chunks"].append(index["chunks"][0]), "twice"),
        (lambda index: index["chunks"].clear(), "empty"),
        (lambda index: index.pop("config"), "not a litdata index"),
    ],
)
def test_an_index_that_is_refused(folder, edit, words):
    edit_index(folder, edit)
    with pytest.raises(ShapeSpecError, match=rf"index\.json: .*{words}"):
        TokenBlocks(folder, 10)


def test_an_absurd_index(folder):
    (folder / "index.json").write_text("[" * 200_000)
    with pytest.raises(ShapeSpecError, match="nested too deep"):
        TokenBlocks(folder, 10)
    with (folder / "index.json").open("wb") as file:
        file.truncate(10**9)
    with pytest.raises(ShapeSpecError, match="the limit is"):
        TokenBlocks(folder, 10)
