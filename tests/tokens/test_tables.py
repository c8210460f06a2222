"""Parquet, Arrow and MDS, as their own writers store them."""

import json
import pickle
import sys

import numpy as np
import pytest

from shapespec import ShapeSpecError
from shapespec.cli.main import main
from shapespec.tokens import TokenBlocks, scan_tokens

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

ROWS = [list(range(100 * n, 100 * n + size)) for n, size in enumerate([5, 9, 0, 0, 1, 30, 7, 7])]
TOKENS = [token for row in ROWS for token in row]


def table(rows=ROWS, kind=None):
    ids = pa.array(rows, kind or pa.list_(pa.int32()))
    return pa.table({"text": ["word"] * len(rows), "input_ids": ids, "attention_mask": ids})


def write_arrow(new, **options):
    def write(data, path):
        with new(path, data.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(data, 2)

    return write


WRITERS = {
    "a.parquet": lambda data, path: pq.write_table(data, path, 2),
    "B.PARQUET": lambda data, path: pq.write_table(data, path, write_statistics=False),
    "stream.arrow": write_arrow(pa.ipc.new_stream),
    "file.feather": write_arrow(pa.ipc.new_file, compression="zstd"),
}


def assert_holds_the_tokens(path, **options):
    blocks = pickle.loads(pickle.dumps(TokenBlocks(path, 4, **options)))
    backwards = [blocks[index].tolist() for index in reversed(range(len(blocks)))]
    assert backwards[::-1] == np.reshape(TOKENS[:56], (14, 4)).tolist()
    assert blocks[0].dtype == blocks.spec.dtype == "int32"
    report = scan_tokens(path, 705, **options)
    assert [(bad["offset"], bad["id"]) for bad in report.bad_ids] == [(57, 705), (58, 706)]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    "data",
    [
        table(),
        table([*ROWS[:3], None, *ROWS[4:]], pa.large_list(pa.int32())),
        table([[token] for token in TOKENS], pa.list_(pa.int32(), 1)),
        pa.table({"tokens": pa.array(TOKENS, pa.int32())}),
    ],
)
def test_blocks_cross_rows_and_row_groups(tmp_path, name, data):
    WRITERS[name](data, str(tmp_path / name))
    assert_holds_the_tokens(tmp_path)


def test_a_saved_dataset_is_read_without_its_caches(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset(table()).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"more": 1})
    assert list(tmp_path.glob("cache-*.arrow"))
    assert_holds_the_tokens(tmp_path)


def inspect(capsys, *words):
    main(["inspect", *map(str, words), "--json", "-"])
    return json.loads(capsys.readouterr().out)


def test_inspect_describes_tokens_or_else_columns(tmp_path, capsys):
    pq.write_table(table(), tmp_path / "a.parquet")
    facts = inspect(capsys, tmp_path)
    assert (facts["format"], facts["tokens"], facts["documents"]) == ("parquet", 59, 8)
    pq.write_table(table().rename_columns(["text", "a", "b"]), tmp_path / "a.parquet")
    specs = [array["spec"] for array in inspect(capsys, tmp_path)["arrays"]]
    assert specs == ["object[8]", "int32[8, a_len]", "int32[8, b_len]"]
    assert inspect(capsys, tmp_path, "--column", "b", "--block-size", 8)["blocks"] == 7


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (table().rename_columns(["text", "a", "b"]), {}, "several columns .* 'a', 'b'"),
        (table().select(["text"]), {}, "no column of token ids"),
        (table(), {"column": "ids"}, "no column 'ids'"),
        (table(), {"column": "text"}, "holds string, not integers"),
        (table(), {"dtype": "uint16"}, "not the uint16 given"),
        (table([[1, None]]), {}, "a null among"),
    ],
)
def test_what_holds_no_tokens_is_refused(tmp_path, data, options, cause):
    pq.write_table(data, tmp_path / "a.parquet")
    with pytest.raises(ShapeSpecError, match=rf"a\.parquet: .*{cause}"):
        TokenBlocks(tmp_path, 2, **options)[0]


@pytest.mark.parametrize("name", WRITERS)
def test_a_cut_file_and_a_missing_library_are_named(tmp_path, name, monkeypatch):
    WRITERS[name](table(), str(path := tmp_path / name))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ShapeSpecError, match=f"{name}: .*cut short"):
        TokenBlocks(path, 4)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ShapeSpecError, match="pip install pyarrow"):
        TokenBlocks(path, 4)


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize(
    "columns",
    [
        {"tokens": "ndarray:int32"},
        {"tokens": "ndarray", "text": "str"},
        {"tokens": "bytes", "number": "int"},
    ],
)
def test_mds(tmp_path, columns, compression):
    streaming = pytest.importorskip("streaming")
    with streaming.MDSWriter(out=str(tmp_path), columns=columns, compression=compression) as writer:
        for row in filter(None, ROWS):
            ids = np.array(row, "int32")
            stored = ids.tobytes() if columns["tokens"] == "bytes" else ids
            writer.write({"tokens": stored, "text": "x" * (40 - 4 * len(row)), "number": 1})
    files = sorted(tmp_path.iterdir())
    assert_holds_the_tokens(tmp_path, dtype="int32" if columns["tokens"] == "bytes" else None)
    assert sorted(tmp_path.iterdir()) == files
    files[1].write_bytes(files[1].read_bytes()[:-1])
    with pytest.raises(ShapeSpecError, match=r"shard\.00000\.mds.*cut short"):
        TokenBlocks(tmp_path, 4, dtype="int32")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, "the file is missing"),
        ({"column_encodings": ["pkl"]}, "pickles"),
        ({"column_encodings": ["bytes"]}, "give dtype="),
        ({"raw_data": {"basename": "../shard.mds"}}, "outside its folder"),
        ({"format": "json"}, "not mds"),
        ({"column_names": 3}, "damaged"),
    ],
)
def test_a_bad_mds_index_is_refused(tmp_path, change, cause):
    shard = {"format": "mds", "column_names": ["tokens"], "column_encodings": ["ndarray:int32"]}
    shard |= {"raw_data": {"basename": "shard.mds"}, "zip_data": None}
    (tmp_path / "index.json").write_text(json.dumps({"shards": [shard | change]}), "utf-8-sig")
    with pytest.raises(ShapeSpecError, match=cause):
        TokenBlocks(tmp_path, 4)
