import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from shapespec import ShapeDtypeStruct, ShapeSpecError, spec_of
from shapespec.tokens import TokenBlocks
from shapespec.tokens.blocks import MAX_OPEN_FILES
from tests.tokens.writers import SAMPLES, write_llmc, write_megatron


def values(blocks):
    return [block.tolist() for block in blocks]


def write_raw(path, tokens, dtype="uint16"):
    path.parent.mkdir(exist_ok=True)
    np.asarray(tokens, dtype).tofile(path)
    return path


@pytest.fixture
def raw(tmp_path):
    return write_raw(tmp_path / "train.bin", range(10))


def test_blocks_of_a_raw_file(raw):
    blocks = TokenBlocks(raw, 4, dtype="uint16")
    assert values(blocks) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert blocks.spec == spec_of(blocks[0]) == ShapeDtypeStruct((4,), "uint16")
    assert type(blocks[0]) is np.ndarray
    assert blocks[-1].tolist() == blocks[np.int64(1)].tolist() == blocks[torch.tensor(1)].tolist()


@pytest.mark.parametrize(("index", "error"), [(2, IndexError), (-3, IndexError), (0.0, TypeError)])
def test_bad_index(raw, index, error):
    with pytest.raises(error) as caught:
        TokenBlocks(raw, 4, dtype="uint16")[index]
    assert isinstance(caught.value, ShapeSpecError)


@pytest.mark.parametrize("size", [0, -1, 2.0, True, "4", None, 2**70])
def test_bad_block_size(raw, size):
    with pytest.raises(ShapeSpecError, match="block_size"):
        TokenBlocks(raw, size, dtype="uint16")


@pytest.mark.parametrize("dtype", [np.uint16, torch.uint16, "UInt16", "<u2", np.dtype("uint16")])
def test_spellings_of_the_dtype(raw, dtype):
    assert len(TokenBlocks(str(raw), 5, dtype=dtype)) == 2


def test_files_are_in_natural_order_and_blocks_never_cross_them(tmp_path):
    for name, tokens in (("s10.bin", [7, 8]), ("s2.BIN", [4, 5, 6]), ("s1.bin", [1, 2, 3])):
        write_raw(tmp_path / name, tokens)
    write_raw(tmp_path / "s0.bin", [])
    write_raw(tmp_path / "s3.bin", [9])
    write_raw(tmp_path / "._s1.bin", [9, 9])
    (tmp_path / "meta.pkl").write_bytes(b"not tokens")
    for path in (tmp_path, tmp_path / "*", tmp_path / "**", tmp_path / "s*"):
        assert values(TokenBlocks(path, 2, dtype="uint16")) == [[1, 2], [4, 5], [7, 8]]


def test_a_list_keeps_its_order_and_formats_mix(tmp_path, raw):
    np.save(tmp_path / "a.npy", np.arange(20, 25, dtype="uint16"))
    write_megatron(tmp_path / "m", [[range(30, 35)]], "uint16")
    write_llmc(tmp_path / "c.bin", np.arange(40, 45, dtype="uint16"))
    paths = [tmp_path / "m", raw, tmp_path / "c.bin", tmp_path / "a.npy"]
    assert [b[0] for b in TokenBlocks(paths, 5, dtype="uint16")] == [30, 0, 5, 40, 20]


def test_a_name_that_looks_like_a_glob(tmp_path):
    path = write_raw(tmp_path / "run[1]" / "t[0].bin", [1, 2])
    assert (
        len(TokenBlocks(path, 2, dtype="u2")) == len(TokenBlocks(path.parent, 2, dtype="u2")) == 1
    )


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("absent", "no such file or folder"),
        ("*.npy", "no file matches"),
        (".", "give one of its folders, such as train"),
        ("s3://bucket/data", "only local files"),
        ("", "not a path"),
        ("a\0b", "not a path"),
        ([], "empty"),
        (3, "expected a path"),
        ("x" * 5000, "no such file"),
    ],
)
def test_bad_paths(tmp_path, monkeypatch, path, words):
    monkeypatch.chdir(tmp_path)
    write_raw(tmp_path / "train" / "0.bin", [1, 2])
    with pytest.raises(ShapeSpecError, match=words):
        TokenBlocks(path, 2, dtype="uint16")


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.bin")
    with pytest.raises(ShapeSpecError, match="not a regular file"):
        TokenBlocks(tmp_path, 2, dtype="uint16")


def test_mixed_dtypes_and_origins(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(4, "int32"))
    np.save(tmp_path / "b.npy", np.zeros(4, "uint16"))
    with pytest.raises(ShapeSpecError, match=r"b\.npy.*uint16.*a\.npy.*mixed dtypes"):
        TokenBlocks(tmp_path, 2)
    with pytest.raises(ShapeSpecError, match=r"torch int32.*numpy int32"):
        TokenBlocks([tmp_path / "a.npy", SAMPLES / "torch_int32"], 2)
    with pytest.raises(ShapeSpecError, match="holds int32 tokens, not the uint16 given"):
        TokenBlocks(tmp_path / "a.npy", 2, dtype="uint16")


def test_a_block_is_its_own_copy(raw):
    blocks = TokenBlocks(raw, 4, dtype="uint16")
    first = blocks[0]
    first[0] = 99
    blocks.close()
    assert blocks[0][0] == 0
    del blocks
    raw.write_bytes(b"")
    assert first.tolist() == [99, 1, 2, 3]


def test_a_file_that_shrinks_before_it_is_mapped(raw):
    blocks = TokenBlocks(raw, 4, dtype="uint16")
    raw.write_bytes(b"12")
    with pytest.raises(ShapeSpecError, match=r"train\.bin: is cut short"):
        blocks[1]


def test_few_files_stay_open_also_under_threads(tmp_path):
    for number in range(200):
        write_raw(tmp_path / f"{number}.bin", [number] * 2)
    before = len(os.listdir("/dev/fd"))
    blocks = TokenBlocks(tmp_path, 2, dtype="uint16")
    assert len(os.listdir("/dev/fd")) <= before
    order = np.random.default_rng(0).integers(200, size=1000).tolist()
    with ThreadPoolExecutor(4) as pool:
        assert [block[0] for block in pool.map(blocks.__getitem__, order)] == order
    assert len(os.listdir("/dev/fd")) <= before + MAX_OPEN_FILES


def test_a_pickle_holds_no_tokens_and_works_from_another_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_raw(tmp_path / "t.bin", range(50_000))
    blocks = TokenBlocks("t.bin", 10, dtype="uint16")
    expected = blocks[7].tolist()
    data = pickle.dumps(blocks)
    monkeypatch.chdir(SAMPLES)
    assert len(data) < 1000
    assert pickle.loads(data)[7].tolist() == expected


def test_dataloader_workers():
    blocks = TokenBlocks(SAMPLES / "torch_int32", 10)
    expected = torch.stack(list(blocks))
    loader = DataLoader(blocks, batch_size=8, num_workers=1, multiprocessing_context="spawn")
    assert torch.equal(torch.cat(list(loader)), expected)


def test_needs_no_framework():
    code = f"""
import sys
sys.modules.update(torch=None, jax=None, litdata=None)
from shapespec import ShapeSpecError
from shapespec.tokens import TokenBlocks, causal_batch
print(causal_batch(TokenBlocks({str(SAMPLES / "numpy_uint16")!r}, 3)[0])["label_ids"])
tensors = TokenBlocks({str(SAMPLES / "torch_int32")!r}, 100)
print(len(tensors), tensors.spec)
try:
    tensors[0]
except ShapeSpecError as error:
    print("pip install torch" in str(error))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.splitlines() == ["[1 2]", "3 int32[100]", "True"], result.stderr
