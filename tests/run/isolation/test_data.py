"""`--data`, and files that only the job's own machine has."""

import glob
import mmap
import os
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec  # torch needs it
import numpy as np
import pytest
import torch

from shapespec import dry_run
from shapespec.cli.main import main
from shapespec.core.errors import UsageError
from shapespec.run.isolation.data.entries import read_entries
from tests.run.isolation.running import LEVELS, make_a_model, supervised, tree

TOP = "/shapespec-test-cluster"
CORPUS = f"{TOP}/team/corpus"


@pytest.fixture(autouse=True)
def sample(project):
    Path("sample/part").mkdir(parents=True)
    Path("sample/a.txt").write_text("first")
    Path("sample/part/b.txt").write_text("second")
    np.save("sample/x.npy", np.arange(6))
    yield
    assert not os.path.exists(TOP)


def run(job, level, *texts, **options):
    report, result = supervised(job, level, data=read_entries(texts), **options)
    assert report.findings == []
    return result


def test_python_sees_a_sample_at_the_path(level):
    def job():
        seen = [
            Path(CORPUS, "a.txt").read_text(),
            Path(f"{TOP}/one.txt").read_text(),
            os.stat(f"{CORPUS}/part/b.txt").st_size,
            sorted(os.listdir(TOP)),
            glob.glob(f"{TOP}/*/corpus/**/b*", recursive=True),
            sorted(map(str, Path(TOP, "team").rglob("*.txt"))),
            [folder for folder, *_ in os.walk(f"{TOP}/team")],
            str(Path(CORPUS, "a.txt").resolve()),
            np.load(f"{CORPUS}/x.npy", mmap_mode="r").tolist(),
            np.fromfile(f"{CORPUS}/a.txt", np.uint8).tobytes(),
        ]
        os.chdir(CORPUS)
        return [*seen, Path("part/b.txt").read_text()]

    assert run(job, level, f"{CORPUS}=sample", f"{TOP}/one.txt=sample/part/b.txt") == [
        "first",
        "second",
        6,
        ["one.txt", "team"],
        [f"{CORPUS}/part/b.txt"],
        [f"{CORPUS}/a.txt", f"{CORPUS}/part/b.txt"],
        [f"{TOP}/team", CORPUS, f"{CORPUS}/part"],
        f"{CORPUS}/a.txt",
        [0, 1, 2, 3, 4, 5],
        b"first",
        "second",
    ]


def damage():
    Path(f"{TOP}/one.txt").write_text("lost")
    np.load(f"{CORPUS}/x.npy", mmap_mode="r+")[:] = 9
    Path(CORPUS, "cache.bin").write_text("new")
    shutil.rmtree(f"{CORPUS}/part")
    os.makedirs(f"{TOP}/out")
    os.chdir(CORPUS)
    with open("a.txt", "a") as file:
        file.write("!")
    os.rename("a.txt", f"{TOP}/out/a.txt")
    return Path(TOP, "out/a.txt").read_text(), sorted(os.listdir(CORPUS)), int(np.load("x.npy")[0])


@pytest.mark.parametrize(
    ("level", "options"),
    [*((level, {"keep_files": True}) for level in LEVELS), ("python", {"protect_files": False})],
)
def test_the_job_sees_its_writes_and_the_sample_stays_as_it_is(level, options):
    before = tree()
    result = run(damage, level, f"{CORPUS}=sample", f"{TOP}/one.txt=sample/part/b.txt", **options)
    assert result == ("first!", ["cache.bin", "x.npy"], 9)
    assert tree() == before


def test_nothing_that_was_prepared_from_a_sample_stays():
    report = dry_run(lambda: shutil.copy(f"{CORPUS}/a.txt", "tokens"), data={CORPUS: "sample"})
    assert report.status == "ok" and not os.path.exists("tokens")
    assert report.assumptions == [f"sample stood in for {CORPUS}"]


def test_a_file_that_is_here_is_replaced_and_kept(level):
    def job():
        return Path("sample/a.txt").read_text(), os.path.getsize("data/train.bin")

    before = tree()
    texts = "sample/a.txt=sample/part/b.txt", "data/train.bin=uint16[50]"
    assert run(job, level, *texts) == ("second", 100)
    assert tree() == before


@pytest.mark.parametrize("level", ["landlock"])
def test_arrow_reads_a_sample(level):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    os.mkdir("tables")
    parquet.write_table(arrow.table({"n": [1, 2]}), "tables/0.parquet")

    def job():
        path = f"{CORPUS}/0.parquet"
        tables = parquet.ParquetFile(path).read(), parquet.read_table(arrow.memory_map(path))
        return [each["n"].to_pylist() for each in (*tables, parquet.read_table(CORPUS))]

    assert run(job, level, f"{CORPUS}=tables") == [[1, 2]] * 3


def test_image_and_hdf5_libraries_read_a_sample(level):
    cv2, h5py, image = map(pytest.importorskip, ("cv2", "h5py", "PIL.Image"))
    image.new("RGB", (3, 2)).save("sample/i.png")
    with h5py.File("sample/d.h5", "w") as file:
        file["x"] = [1, 2]

    def job():
        path, values = f"{CORPUS}/i.png", h5py.File(f"{CORPUS}/d.h5")["x"][:].tolist()
        return cv2.imread(path).shape, image.open(path).size, values

    assert run(job, level, f"{CORPUS}=sample") == ((2, 3, 3), (3, 2), [1, 2])


@pytest.mark.parametrize("level", ["landlock"])  # an overlay is the same for every process
def test_ranks_workers_and_children_see_it(level):
    def job():
        assert reads_in_a_worker() == 5
        if os.environ["RANK"] == "1":
            code = f"print(open('{CORPUS}/a.txt').read())"
            assert subprocess.check_output([sys.executable, "-c", code]) == b"first\n"
        return True

    assert run(job, level, f"{CORPUS}=sample", ranks=2)


@pytest.mark.parametrize("level", ["overlay", "python"])
def test_a_large_file_from_a_spec_has_its_values_everywhere_and_takes_no_room(level):
    path, at = f"{TOP}/train.bin", 7_000_000_001

    def job():
        with open(path, "rb") as file:
            file.seek(2 * at)
            copies = [
                np.frombuffer(file.read(40_000_000), np.uint16)[-2000:],
                np.frombuffer(os.pread(file.fileno(), 4000, 2 * at + 39_996_000), np.uint16),
                np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint16),
            ]
        wholes = copies.pop(), np.memmap(path, np.uint16), np.fromfile(path, np.uint16)
        copies += [whole[at + 19_998_000 :][:2000] for whole in wholes]
        facts = os.stat(path)
        assert all(np.array_equal(copies[0], each) for each in copies)
        assert facts.st_blocks * 512 < 40 << 20 and len(set(copies[0].tolist())) > 1500
        return facts.st_size, int(copies[0].min()), int(copies[0].max()), bool(wholes[1][-1])

    assert run(job, level, f"{path}=uint16[9000000000] in 5..50256") == (18 * 10**9, 5, 50256, True)


@pytest.mark.parametrize("rows", [3, 10**9])
@pytest.mark.parametrize("mode", [None, "r"])
def test_a_npy_file_from_a_spec(rows, mode):
    def job():
        array = np.load(f"{TOP}/x.npy", mmap_mode=mode)
        assert (array.shape, array.dtype) == ((rows, 4), np.float32)
        assert 2 < array[-1].min() < array[-1].max() < 3

    assert dry_run(job, data={f"{TOP}/x.npy": f"float32[{rows}, 4] in 2..3"}).findings == []


@pytest.mark.parametrize(("words", "codes"), [(50257, []), (50256, ["index-range"])])
def test_the_range_of_a_spec_is_checked_against_the_model(words, codes):
    def job():
        ids = np.memmap(f"{TOP}/t.bin", np.uint16, "r")[3_000_000_000:][:256]
        torch.nn.Embedding(words, 8)(torch.from_numpy(ids.astype(np.int64)))

    report = dry_run(job, data=f"{TOP}/t.bin=uint16[9000000000] in 0..50256")
    assert [finding.code for finding in report.findings] == codes


@pytest.mark.parametrize(
    "setting", [f'data = {{ "{CORPUS}" = "sample" }}', f'data = ["{CORPUS}=sample"]']
)
def test_the_settings_are_relative_to_their_file_and_a_flag_comes_first(setting, monkeypatch):
    Path("pyproject.toml").write_text(f"[tool.shapespec]\n{setting}")
    monkeypatch.chdir("sample")
    Path("job.py").write_text(f"open('{CORPUS}/a.txt')")
    assert main(["run", "job.py"]) == 0
    assert main(["run", "job.py", "--data", f"{CORPUS}=part"]) == 3


def test_a_path_may_hold_an_equals_sign():
    (entry,) = read_entries(f"{TOP}/lang=en=sample")
    assert (entry.path, entry.source) == (f"{TOP}/lang=en", os.path.abspath("sample"))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ("/x", "must look like PATH=LOCAL"),
        (7, "must look like PATH=LOCAL"),
        ({"/x": 7}, "a local path or a spec"),
        ("/x=", "it needs a path"),
        ("/x=nowhere", "nowhere does not exist"),
        ("/=sample", "holds the working directory"),
        ("s3://bucket/x=sample", "not a URL"),
        ("sample=sample/part", "is itself replaced"),
        (["/x=sample/a.txt", "/x/y=sample"], "given as a file"),
        ("/x=int[5]", "one dtype"),
        ("/x=uint8[N]", "must be a number"),
        ("/x=uint8[5] in 0..256", "can't hold"),
        ("/x=uint8[5] in 1..", "two numbers"),
        ("/x=uint8[9999999999999999]", "larger than 2 TiB"),
        ("/x.Parquet=uint8[5]", "a raw or a .npy file"),
    ],
)
def test_bad_entries_are_refused(data, problem):
    with pytest.raises(UsageError, match=problem):
        dry_run(make_a_model, data=data)


def asserts():
    assert os.path.isdir(CORPUS)


def exits():
    if not Path(CORPUS).exists():
        sys.exit("prepare the data first")


def loads_nothing():
    torch.utils.data.DataLoader(glob.glob(f"{CORPUS}/*.bin"), shuffle=True)


def reads_through_a_link():
    os.symlink(CORPUS, "data")
    np.load("data/x.npy")


class Remote(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        return len(Path(CORPUS, "a.txt").read_text())


def reads_in_a_worker():
    return next(iter(torch.utils.data.DataLoader(Remote(), num_workers=1))).item()


@pytest.mark.parametrize(
    "job",
    [
        lambda: np.memmap(f"{CORPUS}/train.bin", mode="r"),
        lambda: np.loadtxt(f"{CORPUS}/train.txt"),
        lambda: torch.load(f"{CORPUS}/x.pt"),
        lambda: os.listdir(CORPUS),
        lambda: fsspec.filesystem("file").glob(f"{CORPUS}/*.jsonl")[0],
        lambda: subprocess.run(["cat", f"{CORPUS}/a.txt"], check=True),
        lambda: list(Path(CORPUS).rglob("*.jpg")),
        *(asserts, exits, loads_nothing, reads_through_a_link, reads_in_a_worker),
    ],
)
def test_a_file_of_another_machine_is_inconclusive(job):
    report = dry_run(job)
    (finding,) = report.findings
    assert (report.status, finding.code, finding.file) == ("inconclusive", "missing-data", __file__)
    assert f"this machine has no {TOP}" in finding.message and f"--data {CORPUS}" in finding.help


def falls_back():
    try:
        os.listdir(CORPUS)
    except FileNotFoundError:
        int("a fault")


def probes():
    os.path.exists(CORPUS)
    assert len("a fault") == 1


def misses_its_own_file():
    os.makedirs(f"{TOP}/out")
    Path(TOP, "out/last.pt").touch()
    Path(TOP, "out/best.pt").read_bytes()


@pytest.mark.parametrize(
    "job",
    [
        lambda: Path("sample/nothing").read_text(),
        lambda: Path("/usr/nothing/x").read_text(),
        lambda: {}["/encoder/layer"],
        *(falls_back, probes, misses_its_own_file),
    ],
)
def test_other_errors_stay_errors(job):
    report = dry_run(job, data={f"{TOP}/other": "sample"})
    assert [finding.code for finding in report.findings] == ["exception"]


def test_a_program_reads_the_sample_and_can_t_change_it(kernel):
    def job():
        assert subprocess.check_output(["cat", f"{CORPUS}/a.txt"]) == b"first"
        subprocess.run(f"echo lost > {CORPUS}/a.txt; rm -r {CORPUS}/part", shell=True)

    before = tree()
    assert dry_run(job, data={CORPUS: "sample"}).findings == [] and tree() == before


def test_a_reader_that_can_t_see_the_sample_is_inconclusive():
    report = dry_run(lambda: torch.from_file(f"{CORPUS}/a.txt", size=1), data={CORPUS: "sample"})
    (finding,) = report.findings
    assert finding.code == "missing-data" and "this reader can't see" in finding.message
