"""Nothing that a dry run made up stays, and what it prepared from real data does."""

import json
import logging
import os
import pickle
import shlex
import subprocess
import threading
from pathlib import Path

import datasets
import jax
import numpy as np
import pytest
import torch
import torch.distributed as dist

from shapespec import dry_run
from tests.run.isolation.running import command, make_a_model, names, supervised, tree


def features():
    with torch.no_grad():
        return make_a_model()(torch.ones(3, 2)).numpy()


def prepare_and_train():
    os.makedirs("data")
    os.makedirs("out/logs")
    np.arange(4, dtype="uint8").tofile("data/corpus.bin")
    tokens = np.memmap("data/tokens.bin", "uint8", "w+", shape=2)
    tokens[:] = 7
    cache = np.lib.format.open_memmap("data/cache.npy", "w+", "float32", (3, 2))
    cache[0] = 1
    Path("out/latest").write_text("0")
    log = logging.FileHandler("out/logs/train.log")
    unwritten = open("results.json", "w")  # noqa: SIM115
    cache[:] = features()
    log.emit(logging.makeLogRecord({"msg": "loss 0.5"}))
    np.save("features.npy", features())
    Path("model.pkl").write_bytes(pickle.dumps(make_a_model()))
    torch.save(make_a_model().state_dict(), "out/step1.pt")
    Path("out/latest").write_text("1")
    os.symlink("step1.pt", "out/best")
    Path("out/DONE").touch()
    assert torch.load("out/best").keys() == {"weight", "bias"} and unwritten
    return subprocess.check_output(["cat", "out/latest", "out/logs/train.log"])


MADE_UP = ["data/cache.npy", "features.npy", "model.pkl", "out/DONE", "out/best", "out/latest"]
MADE_UP += ["out/logs/train.log", "out/step1.pt", "results.json"]
PREPARED = {"data": {"corpus.bin": b"\0\1\2\3", "tokens.bin": b"\7\7"}}


def test_only_what_was_prepared_stays(level):
    report, seen = supervised(prepare_and_train, level)
    assert report.status == "ok", str(report)
    assert seen == (b"" if level == "python" else b"1loss 0.5\n")
    assert tree() == PREPARED
    assert names(report.files["kept"]) == ["data/corpus.bin", "data/tokens.bin"]
    assert names(report.files["discarded"]) == MADE_UP
    assert "discarded: data/cache.npy, features.npy" in report.to_text(verbose=True)


def test_a_live_process_is_guarded_when_asked():
    report = dry_run(prepare_and_train, protect_files=True)
    assert names(report.files["discarded"]) == MADE_UP and tree() == PREPARED
    assert json.loads(json.dumps(report.to_dict()))["guard"]["level"] == "python"


def test_keep_files_keeps_all_but_checkpoints_without_weights(level):
    Path("old").write_text("precious")

    def job():
        np.save("features.npy", features())
        os.mkdir("checkpoint-5")
        torch.save(make_a_model(), "checkpoint-5/model.tmp")
        os.rename("checkpoint-5/model.tmp", "checkpoint-5/model.pt")
        Path("checkpoint-5/state.json").write_text("{}")
        with open("last.pt", "wb") as file:
            torch.save(make_a_model(), file)
        Path("old").write_text("new")
        open("unclosed.log", "w").write("text")  # noqa: SIM115

    report, _ = supervised(job, level, keep_files=True)
    assert names(report.files["kept"]) == ["features.npy", "unclosed.log"], str(report)
    assert tree().keys() == {"features.npy", "unclosed.log", "old"}
    assert (tree()["old"], tree()["unclosed.log"]) == (b"precious", b"text")


def test_without_the_guard_everything_is_written():
    Path("old").write_text("precious")

    def job():
        np.save("features.npy", features())
        os.mkdir("checkpoint-5")
        torch.save(make_a_model(), "checkpoint-5/model.pt")
        Path("checkpoint-5/state.json").write_text("{}")
        Path("old").write_text("new")

    for run in (dry_run, lambda job, **off: supervised(job, "python", **off)[0]):
        assert run(job, protect_files=False).guard["level"] == "off"
        assert tree().keys() == {"features.npy", "old"} and tree()["old"] == b"new"


def test_a_job_without_abstract_tensors_keeps_its_files(level):
    def job():
        os.makedirs("data/empty")
        Path("data/corpus").write_text("real")

    supervised(job, level)
    assert tree() == {"data": {"empty": {}, "corpus": b"real"}}


def test_an_old_file_is_not_left_under_a_second_name(level):
    Path("out").mkdir()
    Path("out/best").write_text("old")
    Path("log").write_text("old")
    before = tree()

    def job():
        os.rename("out", "out.bak")
        with open("log", "a") as file:
            file.write("more")
        os.rename("log", "log.1")
        make_a_model()

    assert supervised(job, level)[0].status == "ok" and tree() == before


def test_what_others_write_meanwhile_stays(level):
    started, written = os.pipe(), os.pipe()

    def job():
        make_a_model()
        os.makedirs("out")
        Path("out/metrics.json").write_text("0.5")
        os.write(started[1], b"x")
        os.read(written[0], 1)

    def real_run():
        os.read(started[0], 1)
        os.makedirs("out", exist_ok=True)
        Path("out/real.pt").write_text("real")
        Path("notes").write_text("real")
        os.write(written[1], b"x")

    threading.Thread(target=real_run, daemon=True).start()
    supervised(job, level)
    assert tree() == {"out": {"real.pt": b"real"}, "notes": b"real"}


@pytest.mark.parametrize("exists", [False, True])
def test_downloads_and_locks_stay_and_results_do_not(level, exists, tmp_path):
    cache = tmp_path / "cache" / "huggingface"
    if exists:
        cache.mkdir(parents=True)

    def job():
        make_a_model()
        for name in (
            "hub/blob",
            "datasets/downloads/raw",
            "datasets/a.lock",
            "datasets/x/cache.arrow",
        ):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            (cache / name).write_text("x")

    assert supervised(job, level)[0].status == "ok"
    datasets = {"downloads": {"raw": b"x"}, "a.lock": b"x"}
    assert tree(tmp_path / "cache") == {
        "huggingface": {"hub": {"blob": b"x"}, "datasets": datasets}
    }
    assert sorted(os.listdir(tmp_path)) == ["cache", "project"]


def test_a_mapped_dataset_stays_only_if_no_model_made_it(level):
    datasets.Dataset.from_dict({"x": [1, 2]}).save_to_disk("ds")
    before = set(tree("ds"))

    def job():
        tokenised = datasets.load_from_disk("ds").map(lambda row: {"y": row["x"] + 1})
        embedded = tokenised.map(lambda row: {"z": features().tolist()})
        return list(embedded["y"]), os.path.basename(tokenised.cache_files[0]["filename"])

    report, result = supervised(job, level)
    assert report.status == "ok", str(report)
    assert result[0] == [2, 3] and set(tree("ds")) == before | {result[1]}


def test_ranks_see_each_other_s_files(level):
    def job():
        dist.init_process_group("gloo")
        torch.save(make_a_model().state_dict(), f"shard{dist.get_rank()}.pt")
        dist.barrier()
        assert all(torch.load(f"shard{rank}.pt") for rank in range(3))

    report, _ = supervised(job, level, ranks=3)
    assert report.status == "ok" and tree() == {}, str(report)
    assert len(report.files["discarded"]) == 3


def test_each_attempt_finds_the_files_as_they_were(level):
    Path("count").write_text("0")

    def job():
        make_a_model()
        seen = sorted(os.listdir()), Path("count").read_text()
        Path("count").write_text("1")
        Path("DONE").touch()
        return seen

    assert [supervised(job, level)[1] for _ in range(2)] == [(["count"], "0")] * 2


def test_what_a_jax_job_makes_up_is_discarded():
    def job():
        Path("corpus").write_text("real")
        weights = jax.random.normal(jax.random.key(0), (2000, 2000))
        Path("best.json").write_text(str(float((weights @ weights).mean())))

    report = dry_run(job, protect_files=True)
    assert names(report.files["discarded"]) == ["best.json"] and tree() == {"corpus": b"real"}


@pytest.mark.parametrize("folders", [0, 1100])  # which use up the layers
@pytest.mark.parametrize("level", ["overlay"], indirect=True)
def test_a_project_that_holds_a_mount_is_guarded(level, folders):
    """In a user namespace, as in a container with a volume."""
    Path("data").mkdir()
    for number in range(folders):
        Path(f"../run{number}").mkdir()
    Path("old").write_text("old")
    Path("train.py").write_text(
        "import os\nassert not os.system('echo new > old && echo new > data/old && cat data/old')"
    )
    run = shlex.join(["unshare", "-Urm", *command("train.py"), "-v"])
    line = f"mount -t tmpfs none data && echo old > data/old && {run} && cat data/old"
    output = subprocess.check_output(["unshare", "-Urm", "sh", "-c", line], text=True)
    assert output.startswith("new\n") and output.endswith("old\n") and "by an overlay" in output
    assert tree()["old"] == b"old"
