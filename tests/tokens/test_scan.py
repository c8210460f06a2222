import multiprocessing
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

from shapespec import ShapeSpecError
from shapespec.tokens import scan, scan_tokens
from tests.tokens.writers import SAMPLES


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "PIECE_BYTES", 10_000)
    monkeypatch.setattr(scan, "MAX_PENDING", 4)
    tokens = np.random.default_rng(0).integers(1000, size=(3, 20_000), dtype="int32")
    tokens[1, [2499, 2500, 19_999]] = 1000, -100, 70_000
    for number, row in enumerate(tokens):
        np.save(tmp_path / f"{number}.npy", row)
    return tmp_path


def test_gives_the_file_and_offset(corpus):
    calls = []
    report = scan_tokens(corpus, 1000, progress=lambda *call: calls.append(call))
    [finding] = report.findings
    assert (report.status, finding.code) == ("failed", "token-range")
    assert finding.file == str(corpus / "1.npy")
    assert "id 1000 at offset 2499" in finding.message
    found = [(bad["offset"], bad["id"]) for bad in report.bad_ids]
    assert found == [(2499, 1000), (2500, -100), (19_999, 70_000)]
    for bad in report.bad_ids:
        assert np.fromfile(bad["file"], "int32", 1, offset=bad["byte"]) == bad["id"]
    assert (report.scanned, report.out_of_range, report.max_id) == (60_000, 3, 70_000)
    assert (len(calls), calls[-1]) == (24, (60_000, 60_000))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", ">i2", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("vocab", [1, 100, 127, 128, 256, 40_000, 2**16, 2**40])
def test_counts_as_plain_python_does(tmp_path, dtype, vocab):
    limits = np.iinfo(dtype)
    ids = [limits.min, limits.max, 0, 99, 100, 127]
    np.array(ids, dtype).tofile(tmp_path / "t.bin")
    report = scan_tokens(tmp_path, vocab, dtype=dtype)
    assert report.out_of_range == sum(not 0 <= token < vocab for token in ids)
    assert report.max_id == limits.max


def test_a_clean_dataset_and_an_empty_one(tmp_path):
    report = scan_tokens(SAMPLES / "torch_int32", 9030)
    assert (report.findings, report.scanned, report.max_id) == ([], 500, 9029)
    (tmp_path / "t.bin").touch()
    assert scan_tokens(tmp_path, 5, dtype="uint16").max_id is None


@pytest.mark.parametrize(
    ("stored", "read", "codes"),
    [
        ("uint32", "uint16", ["token-width"]),
        ("uint16", "uint32", ["token-range", "token-width"]),
        ("uint16", "uint16", []),
    ],
)
def test_signs_of_a_wrong_width(tmp_path, stored, read, codes):
    np.random.default_rng(0).integers(50257, size=9000, dtype=stored).tofile(tmp_path / "t.bin")
    assert [f.code for f in scan_tokens(tmp_path, 50257, dtype=read).findings] == codes


def test_files_of_two_widths_joined(tmp_path):
    ids = np.random.default_rng(0).integers(50257, size=9000)
    (tmp_path / "t.bin").write_bytes(ids.astype("u2").tobytes() + ids[:999].astype("u4").tobytes())
    assert [f.code for f in scan_tokens(tmp_path, 50257, dtype="u2").findings] == ["token-width"]


def test_the_report_stays_short(tmp_path):
    for number in range(50):
        np.save(tmp_path / f"{number}.npy", np.full(100, 7))
    report = scan_tokens(tmp_path, 7)
    assert (len(report.findings), len(report.bad_ids), report.out_of_range) == (20, 100, 5000)
    assert "in 50 files" in report.summary


def test_memory_does_not_grow_with_a_file_full_of_bad_ids(tmp_path):
    np.full(2**23, 9, "uint8").tofile(tmp_path / "t.bin")
    tracemalloc.start()
    report = scan_tokens(tmp_path, 5, dtype="uint8")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.out_of_range == 2**23
    assert peak < 2**20


@pytest.mark.parametrize("vocab", [0, -1, 1.5, None])
def test_bad_vocab_size(vocab):
    with pytest.raises(ShapeSpecError, match="vocab_size"):
        scan_tokens(SAMPLES / "torch_int32", vocab)


@pytest.mark.parametrize(
    "make_executor",
    [ThreadPoolExecutor, lambda: ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))],
)
def test_executors(corpus, make_executor):
    with make_executor() as executor:
        assert scan_tokens(corpus, 1000, executor=executor) == scan_tokens(corpus, 1000)


def test_a_local_dask_cluster(corpus, tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=tmp_path_factory.mktemp("dask"),
    )
    with cluster, distributed.Client(cluster) as client:
        executor = client.get_executor()
        assert scan_tokens(corpus, 1000, executor=executor) == scan_tokens(corpus, 1000)

        np.save(corpus / "1.npy", np.zeros(20_000, "int32"))  # no stale result may come back
        assert scan_tokens(corpus, 1000, executor=executor).status == "ok"

        with pytest.raises(ShapeSpecError, match=r"2\.npy: the file is missing"):
            remove = (corpus / "2.npy").unlink
            scan_tokens(corpus, 1000, executor=executor, progress=lambda *_: remove(True))
