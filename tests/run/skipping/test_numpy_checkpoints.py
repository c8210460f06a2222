"""A checkpoint is found again however it was written, and a large model's takes no room."""

import io
import os
import pickle
import tempfile
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from shapespec import InconclusiveError, dry_run
from tests.run.jax.running import clean

pytestmark = pytest.mark.usefixtures("too_long_to_run_whole")

SMALL, LARGE = 8, 2304


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_torch(width):
    model = nn.Linear(width, width).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        model(torch.ones(2, width).cuda()).sum().backward()
        optimizer.step()
        return {name: x.cpu().numpy() for name, x in model.state_dict().items()}

    return step


def in_jax(width):
    params = {"weight": jax.random.normal(jax.random.key(0), (width, width))}

    @jax.jit
    def update(weight):
        return weight - jax.grad(lambda w: (jnp.ones((2, width)) @ w).sum())(weight)

    def step():
        params["weight"] = update(params["weight"])
        return params

    return step


def by_name(state):
    np.savez("last", **state)


def compressed(state):
    np.savez_compressed("last.npz", **state)


def as_one_object(state):
    with open("last.npz", "wb") as file:
        np.save(file, jax.device_get(state))


def pickled(state):
    with open("last.npz", "wb") as file:
        pickle.dump(jax.device_get(state), file)


def renamed(state):
    np.savez("partial", **state)
    os.replace("partial.npz", "last.npz")


def through_a_descriptor(state):
    descriptor, name = tempfile.mkstemp(dir=".")
    with os.fdopen(descriptor, "wb") as file:
        pickle.dump(state, file)
    os.replace(name, "last.npz")


@pytest.mark.parametrize("width", [SMALL, LARGE])
@pytest.mark.parametrize("build", [in_torch, in_jax])
@pytest.mark.parametrize(
    "save", [by_name, compressed, as_one_object, pickled, renamed, through_a_descriptor]
)
def test_the_restart_reads_it(save, build, width):
    sizes, loaded = set(), set()

    def job():
        if os.path.exists("last.npz"):
            saved = np.load("last.npz", allow_pickle=True)
            saved = saved.item() if save is as_one_object else saved
            loaded.add((saved["weight"].shape, saved["weight"].dtype))
            return saved["weights"]
        step = build(width)
        for _ in range(3):
            save(step())
            sizes.add(os.path.getsize("last.npz"))

    (finding,) = dry_run(job).findings
    assert "KeyError" in finding.message and "on restart" in str(finding)
    assert loaded == {((width, width), np.dtype("float32"))}
    assert max(sizes) < 20_000 and not os.listdir()


@pytest.mark.parametrize("width", [SMALL, LARGE])
@pytest.mark.parametrize("build", [in_torch, in_jax])
@pytest.mark.parametrize("mmap_mode", [None, "r"])
def test_what_is_loaded_is_what_was_saved(build, width, mmap_mode):
    def job():
        weight = build(width)()["weight"]
        np.save("one", weight)
        np.save("two", [weight, weight])
        loaded = np.load("one.npy", mmap_mode=mmap_mode)
        assert np.array_equal(loaded, weight) and loaded.std() > 0.5
        assert np.load("two.npy").shape == (2, width, width)

    clean(job)


@pytest.mark.parametrize("build", [in_torch, in_jax])
def test_a_large_weight_changes_with_an_update(build):
    def job():
        step = build(LARGE)
        before = np.asarray(step()["weight"])
        assert not np.allclose(before, step()["weight"])

    assert dry_run(job).status == "ok"


def test_a_save_does_not_replay_all_the_updates_before_it():
    def job():
        step = in_jax(1024)
        for _ in range(18):
            state = step()
        tracemalloc.start()
        try:
            np.savez("last", **state)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert clean(job) < 200 << 20


def many_layers_in_torch():
    model = nn.Sequential(*[nn.Linear(1024, 1024, bias=False) for _ in range(40)]).cuda()
    return {name: x.half().cpu().float().numpy() for name, x in model.state_dict().items()}


def many_layers_in_jax():
    def loss(weights):
        return sum((jnp.ones(1024) @ weight).sum() for weight in weights.values())

    weights = {str(n): jnp.ones((1024, 1024), jnp.bfloat16) for n in range(40)}
    return jax.device_get(jax.jit(jax.grad(loss))(weights))


@pytest.mark.parametrize("weights", [many_layers_in_torch, many_layers_in_jax])
def test_a_model_of_many_layers_is_neither_allocated_nor_written(weights):
    def job():
        tracemalloc.start()
        try:
            np.savez(buffer := io.BytesIO(), **(state := weights()))
            buffer.seek(0)
            copies = dict(np.load(buffer)), pickle.loads(data := pickle.dumps(state))
            assert all(x.shape == (1024, 1024) for copy in copies for x in copy.values())
            return tracemalloc.get_traced_memory()[1], len(buffer.getvalue()), data
        finally:
            tracemalloc.stop()

    peak, written, data = clean(job)
    assert peak < 70 << 20 and written + len(data) < 30_000
    with pytest.raises(InconclusiveError, match="no values"):
        pickle.loads(data)


def test_the_copy_of_a_large_weight_is_an_array_like_any_other():
    def job():
        step = in_torch(LARGE)
        first, second = step()["weight"], step()["weight"]
        first[-1] = 0
        assert first.flags.c_contiguous and not first[-1].any() and second[-1].all()
        assert torch.from_numpy(first).view(-1).shape == (LARGE**2,)
        assert pickle.loads(pickle.dumps(np.arange(3))).tolist() == [0, 1, 2]

    clean(job)


@pytest.mark.parametrize("width", [SMALL, LARGE])
def test_torch_loads_such_arrays_only_where_numpy_is_allowed(width):
    allowed = [np.empty(0).__reduce__()[0], np.ndarray, np.dtype, np.dtypes.Float32DType]

    def job():
        torch.save(in_torch(width)(), "last.pt")
        with pytest.raises(pickle.UnpicklingError):
            torch.load("last.pt", weights_only=True)
        with torch.serialization.safe_globals(allowed):
            return torch.load("last.pt", weights_only=True)["weight"].shape

    assert clean(job) == (width, width)


@pytest.mark.parametrize("options", [{}, {"keep_files": True}, {"protect_files": False}])
def test_no_flag_lets_such_a_file_stay_or_replace_a_real_one(options):
    np.savez("old.npz", weight=np.arange(3))

    def job():
        state = in_jax(SMALL)()
        for name in ("old.npz", "new.npz"):
            np.savez(name, **state)
            assert np.load(name)["weight"].shape == (SMALL, SMALL)
        with open("opened.npz", "wb") as file:
            np.savez(file, **state)

    clean(job, **options)
    assert os.listdir() == ["old.npz"] and np.load("old.npz")["weight"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("save", "error"),
    [
        (lambda state: np.savez("missing/last", **state), "FileNotFoundError"),
        (lambda state: np.save("last", state, allow_pickle=False), "ValueError"),
        (lambda state: np.save("last", [state["weight"], jnp.ones(3)]), "ValueError"),
    ],
)
def test_numpy_refuses_what_it_would_in_a_real_run(save, error):
    def job():
        save(in_jax(LARGE)())

    with pytest.raises((OSError, ValueError)) as real:
        save(in_jax(SMALL)())
    (finding,) = dry_run(job, protect_files=False).findings
    assert real.typename == error and str(real.value)[:20] in finding.message
