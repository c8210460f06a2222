import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from flax.training import checkpoints
from flax.training.train_state import TrainState
from safetensors import flax as safetensors

from shapespec import InconclusiveError, spec_of
from tests.run.jax.running import clean, run


def state(size=2**18):
    params = {"w": jax.random.normal(jax.random.key(0), (size, size))}
    return TrainState.create(apply_fn=None, params=params, tx=optax.adam(1e-3))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_manager_neither_writes_nor_rotates_and_can_restore(tmp_path):
    options = ocp.CheckpointManagerOptions(max_to_keep=1, save_interval_steps=2)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        manager.save(0, args=ocp.args.StandardSave({"w": jnp.arange(3)}))
    before = contents(tmp_path)

    def script():
        with ocp.CheckpointManager(tmp_path, options=options) as manager:
            old = manager.restore(0, args=ocp.args.StandardRestore({"w": jnp.zeros(3, int)}))
            now = state()
            saved = [manager.save(n, args=ocp.args.StandardSave(now)) for n in (1, 2)]
            manager.delete(0)
            manager.wait_until_finished()
            target = jax.eval_shape(lambda: now)
            new = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(target))
            return old["w"].tolist(), saved, (new.params["w"] + 1).shape

    report, result = run(script, max_memory="64TiB")
    assert (report.findings, result) == ([], ([0, 1, 2], [False, True], (2**18, 2**18)))
    assert any("wrote nothing" in line for line in report.assumptions)
    assert contents(tmp_path) == before


def test_composite_items(tmp_path):
    def script():
        manager, args = ocp.CheckpointManager(tmp_path), ocp.args
        both = args.Composite(state=args.StandardSave(state()), meta=args.JsonSave({"epoch": 3}))
        manager.save(0, args=both)
        restored = manager.restore(0)
        return restored.meta, restored["state"]["params"]["w"].shape

    assert clean(script, max_memory="64TiB") == ({"epoch": 3}, (2**18, 2**18))


@pytest.mark.parametrize("kind", [ocp.StandardCheckpointer, ocp.PyTreeCheckpointer])
def test_a_forced_save_keeps_the_old_checkpoint(tmp_path, kind):
    (tmp_path / "old").write_text("precious")
    before = contents(tmp_path)

    def script():
        with kind() as checkpointer:
            checkpointer.save(tmp_path, state().params, force=True)
            return checkpointer.restore(tmp_path)["w"].shape

    assert clean(script, max_memory="64TiB") == (2**18, 2**18) and contents(tmp_path) == before


def test_other_savers_write_nothing(tmp_path):
    def script():
        now = state()
        checkpoints.save_checkpoint(tmp_path, now.replace(step=5), 5, overwrite=True)
        safetensors.save_file(now.params, tmp_path / "w.safetensors")
        ocp.v1.save(tmp_path / "v1", now.params)
        jnp.save(tmp_path / "w", now.params["w"])
        np.savez(tmp_path / "all", **now.params)
        assert np.load(tmp_path / "all.npz")["w"].shape == (2**18, 2**18)
        loaded = safetensors.load_file(tmp_path / "w.safetensors")
        return checkpoints.restore_checkpoint(tmp_path, now).step, loaded["w"].shape

    assert clean(script, max_memory="64TiB") == (5, (2**18, 2**18)) and not contents(tmp_path)


def test_reading_what_was_not_written_is_not_the_scripts_fault(tmp_path):
    def script():
        ocp.StandardCheckpointer().save(tmp_path / "run", state().params)
        (tmp_path / "run" / "note.txt").write_text("done")

    assert run(script)[0].status == "inconclusive"


def test_bytes_and_pickles_hold_no_made_up_weights():
    def script():
        params = state().params
        packed, pickled = serialization.to_bytes(params), pickle.dumps(params)
        copies = serialization.from_bytes(params, packed), pickle.loads(pickled)
        assert spec_of(copies) == spec_of((params, params))
        return packed, pickled

    packed, pickled = clean(script, max_memory="64TiB")
    assert len(packed) + len(pickled) < 1000
    with pytest.raises(InconclusiveError, match="no values"):
        pickle.loads(pickled)
