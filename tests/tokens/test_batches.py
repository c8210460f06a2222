from itertools import islice, pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch.utils.data import DataLoader

from shapespec import ShapeDtypeStruct, ShapeSpecError, check, dims, eval_shape, spec_of
from shapespec.tokens import CausalBatch, HeldByRank, TokenBlocks, causal_batch, dummy_batches
from tests.tokens.writers import SAMPLES

CONVERT = {"numpy": np.asarray, "jax": jnp.asarray, "torch": torch.from_numpy}
TYPES = {"numpy": np.ndarray, "jax": jax.Array, "torch": torch.Tensor}
BLOCKS = np.array([[5, 6, 0, 7, 0, 0, 8], [0, 1, 2, 3, 4, 5, 0]], "uint16")
POSITIONS = np.array([[7, 8, 9, 0, 1, 0, 0], [0, 1, 2, 3, 4, 5, 6]], "int32")


def lists(batch):
    return {name: field.tolist() for name, field in batch.items()}


def by_loop(row, eos, bos):
    positions, mask = [0], []
    for token, label in pairwise(row):
        mask.append(token != eos and label != bos)
        positions.append(positions[-1] + 1 if mask[-1] else 0)
    return {
        "input_ids": row[:-1],
        "label_ids": row[1:],
        "input_mask": [True] * len(mask),
        "label_mask": mask,
        "position_ids": positions[:-1],
    }


@given(
    arrays("uint8", st.tuples(st.integers(1, 3), st.integers(2, 9)), elements=st.integers(0, 3)),
    st.sampled_from([None, 0, 300]),
    st.sampled_from([None, 0, 1]),
)
def test_equals_a_plain_loop(blocks, eos, bos):
    rows = [by_loop(row, eos, bos) for row in blocks.tolist()]
    expected = {name: [row[name] for row in rows] for name in rows[0]}
    for convert in (np.asarray, torch.from_numpy):
        assert lists(causal_batch(convert(blocks), eos_token_id=eos, bos_token_id=bos)) == expected


@pytest.mark.parametrize("backend", CONVERT)
@pytest.mark.parametrize("options", [{}, {"eos_token_id": 0}, {"positions": POSITIONS}])
def test_frameworks_agree(backend, options):
    blocks, expected = CONVERT[backend](BLOCKS), causal_batch(BLOCKS, **options)
    for given_as in (blocks, list(blocks), {"input_ids": blocks}):
        batch = causal_batch(given_as, **options)
        assert lists(batch) == lists(expected)
        assert all(isinstance(field, TYPES[backend]) for field in batch.values())
    spec = spec_of(blocks).to_jax() if backend == "jax" else spec_of(blocks)
    assert causal_batch(spec, **options) == spec_of(batch)
    assert check(batch, CausalBatch) == {"B": 2, "T": 6}


def test_under_jit_and_on_the_meta_device():
    expected = causal_batch(BLOCKS, eos_token_id=0)
    assert lists(jax.jit(lambda x: causal_batch(x, eos_token_id=0))(BLOCKS)) == lists(expected)
    assert spec_of(causal_batch(spec_of(BLOCKS).to_torch(), eos_token_id=0)) == spec_of(expected)


def test_given_positions_are_kept():
    rows = [{"input_ids": b, "positions": p} for b, p in zip(BLOCKS, POSITIONS, strict=True)]
    batch = lists(causal_batch(rows))
    assert batch["position_ids"][0] == [7, 8, 9, 0, 1, 0]
    assert batch["label_mask"][0] == [True, True, False, True, False, False]


@pytest.mark.parametrize("shape", [(7,), (1, 7), (0, 7), (2, 3, 7)])
def test_any_leading_axes(shape):
    batch = causal_batch(np.ones(shape, int), eos_token_id=0)
    assert {field.shape for field in batch.values()} == {(*shape[:-1], 6)}


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("cp_size", [1, 2])
def test_fields_are_contiguous_and_share_no_memory(convert, rows, cp_size):
    blocks = convert(BLOCKS[:rows].astype("int64"))
    fields = [np.asarray(field) for field in causal_batch(blocks, cp_size=cp_size).values()]
    for number, field in enumerate(fields):
        assert field.flags.c_contiguous and field.flags.writeable
        assert not any(np.shares_memory(field, other) for other in [blocks, *fields[:number]])


@pytest.mark.parametrize("backend", CONVERT)
def test_context_parallel_slices_join_up(backend):
    blocks = CONVERT[backend](BLOCKS)
    parts = [causal_batch(blocks, eos_token_id=0, cp_rank=rank, cp_size=3) for rank in range(3)]
    for name, whole in lists(causal_batch(blocks, eos_token_id=0)).items():
        assert np.concatenate([part[name] for part in parts], axis=1).tolist() == whole


def test_pipeline_stages():
    first, middle, last = (
        causal_batch(blocks, pp_rank=rank, pp_size=3)
        for rank, blocks in enumerate([BLOCKS, None, BLOCKS])
    )
    assert middle == {name: HeldByRank(2 if "label" in name else 0) for name in first}
    for name, whole in lists(causal_batch(BLOCKS)).items():
        holder, other = (last, first) if "label" in name else (first, last)
        assert (holder[name].tolist(), other[name]) == (whole, middle[name])
    assert spec_of(first)["label_ids"] == HeldByRank(2)
    assert check(first, CausalBatch) == {"B": 2, "T": 6}
    reverse = causal_batch(BLOCKS, pp_size=2, input_pp_rank=1, output_pp_rank=0)
    assert reverse["input_ids"] == HeldByRank(1)


def test_named_dims():
    B, T = dims("B T")
    assert causal_batch(ShapeDtypeStruct((B, T + 1), "uint16"))["label_ids"].shape == (B, T)
    assert causal_batch([ShapeDtypeStruct((T,), "uint16")] * 3)["label_mask"].shape == (3, T - 1)
    halves = causal_batch(ShapeDtypeStruct((B, T + 1), "int32"), cp_size=2)
    assert halves["input_mask"] == ShapeDtypeStruct((B, T // 2), bool)
    with pytest.raises(ShapeSpecError, match="not divisible"):
        causal_batch(ShapeDtypeStruct((B, 2 * T), "int32"), cp_size=2)


@pytest.mark.parametrize("backend", CONVERT)
@pytest.mark.parametrize("shape", [(2, 9), ("B", "2 * T + 1")])
@pytest.mark.parametrize("options", [{}, {"eos_token_id": 0, "cp_size": 2, "cp_rank": 1}])
@pytest.mark.filterwarnings("ignore:the result was checked only")
def test_inside_eval_shape(backend, shape, options):
    spec = ShapeDtypeStruct(shape, "int32")
    traced = eval_shape(lambda blocks: causal_batch(blocks, **options), spec, backend=backend)
    for name, expected in causal_batch(spec, **options).items():
        narrowed = backend == "jax" and "ids" in name
        assert traced[name] == ShapeDtypeStruct(
            expected.shape, "i4" if narrowed else expected.dtype
        )


@pytest.mark.parametrize(
    "fault", [{"label_ids": BLOCKS}, {"label_mask": np.ones((2, 6))}, {"input_ids": None}]
)
def test_the_contract_names_a_wrong_field(fault):
    with pytest.raises(ShapeSpecError, match=next(iter(fault))):
        check(causal_batch(BLOCKS) | fault, CausalBatch)


@pytest.mark.parametrize(
    ("blocks", "options", "words"),
    [
        (BLOCKS, {"cp_size": 4}, "sequence of 6, which is not divisible by cp_size=4"),
        (spec_of(BLOCKS), {"cp_size": 4}, "not divisible"),
        (BLOCKS, {"cp_size": 2, "cp_rank": 2}, "cp_rank must be less than cp_size"),
        (BLOCKS, {"pp_rank": 1}, "pp_rank must be less than pp_size"),
        (BLOCKS, {"eos_token_id": "</s>"}, "must be an integer"),
        (BLOCKS, {"positions": POSITIONS[:, 1:]}, "blocks' shape"),
        (BLOCKS, {"positions": POSITIONS, "eos_token_id": 0}, "not both"),
        (BLOCKS[:, :1], {}, "at least 2 tokens"),
        (BLOCKS * 1.0, {}, "must hold integers"),
        ([BLOCKS[0], BLOCKS[1, 1:]], {}, r"blocks\[1\] is uint16\[6\]"),
        ([[1, 2], [3]], {}, "one array"),
        ([{"ids": [1, 2]}], {}, "input_ids"),
        ([], {}, "empty"),
        (None, {}, "must be an array"),
    ],
)
def test_bad_input(blocks, options, words):
    with pytest.raises(ShapeSpecError, match=words):
        causal_batch(blocks, **options)


def test_as_a_collate_function():
    loader = DataLoader(TokenBlocks(SAMPLES / "torch_int32", 4), 2, collate_fn=causal_batch)
    assert next(iter(loader))["label_ids"].tolist() == [[1, 2, 3], [5, 6, 7]]


def first_batches(**options):
    return list(islice(dummy_batches(2, 8, 1000, **options), 3))


@pytest.mark.parametrize("backend", CONVERT)
def test_dummy_batches_repeat_on_every_rank_and_framework(backend):
    batches = first_batches(seed=3, backend=backend)
    assert list(map(lists, batches)) == list(map(lists, first_batches(seed=3)))
    assert isinstance(batches[0]["input_ids"], TYPES[backend])
    assert check(batches[0], CausalBatch) == {"B": 2, "T": 8}


def test_dummy_batches_differ_by_step_seed_and_data_parallel_rank():
    runs = [first_batches(seed=seed, dp_rank=rank) for seed in range(4) for rank in range(4)]
    ids = np.array([batch["input_ids"] for run in runs for batch in run])
    assert len(np.unique(ids, axis=0)) == 48
    assert 0 <= ids.min() <= ids.max() < 1000


def test_dummy_labels_on_the_last_stage_follow_the_inputs_on_the_first():
    for first, last in zip(*(first_batches(pp_size=2, pp_rank=r) for r in (0, 1)), strict=True):
        assert first["input_ids"][:, 1:].tolist() == last["label_ids"][:, :-1].tolist()


@pytest.mark.parametrize("options", [{"cp_size": 3}, {"seed": -1}, {"backend": "tf"}, {"tp": 1}])
def test_dummy_batches_fail_at_the_call(options):
    with pytest.raises(ShapeSpecError):
        dummy_batches(2, 8, 1000, **options)
