"""Pins what the backend assumes about JAX's internals, so that an upgrade fails here first."""

import inspect
import os
import re
from importlib import import_module
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from shapespec import dry_run
from shapespec.run.jax import private

LEADING_PARAMETERS = {
    "call": "p args_flat fun args kwargs",
    "execute": "args jaxpr in_shardings out_shardings in_layouts out_layouts donated_invars",
    "compile": "self",
    "lower": "self",
    "device_put": "xs devices srcs copy_semantics",
    "put_shards": "aval sharding xs devices committed enable_x64",
    "join_shards": "shape sharding arrays dtype",
    "stage": "x",
    "reshape": "operand new_sizes",
    "full": "shape fill_value dtype sharding",
    "gradient": "fun primals",
    "get_item": "arr idx indices_are_sorted unique_indices mode fill_value",
    "take": "a indices axis out mode",
    "set_item": "x idx y scatter_op indices_are_sorted unique_indices mode",
    "pmap_devices": "devices backend local_axis_size",
    "dim_equal": "self other",
}


def hooked():
    return {role: getattr(*private.hook_target(role)) for role in private.HOOKS}


@pytest.mark.parametrize("role", private.HOOKS)
def test_a_hooked_function_has_the_parameters_that_we_expect(role):
    expected = LEADING_PARAMETERS[role].split()
    assert list(inspect.signature(hooked()[role]).parameters)[: len(expected)] == expected


def test_hooks_are_removed_also_after_an_error():
    before = hooked()
    assert dry_run(lambda: jnp.ones(2) + jnp.ones(3)).status == "failed"
    assert hooked() == before


def test_the_names_that_we_look_for_in_frames_exist():
    for name in (*private.INDEXING_FILES, *private.LIBRARY_FOLDERS):
        assert os.path.exists(private.INTERNALS + name)
    defined = {
        "ops.scatter": private.SCATTER_FUNCTIONS,
        "lax.slicing": private.DYNAMIC_SLICE_FUNCTIONS,
        "interpreters.partial_eval": [private.TRACING_ENTRY],
        "nn.functions": [private.ONE_HOT],
        "api": private.PLAIN_READERS[:1],
        "public_test_util": private.PLAIN_READERS[1:],
    }
    for module, names in defined.items():
        assert set(names) <= set(dir(import_module(f"jax._src.{module}")))


def test_the_backward_pass_is_marked_in_a_jaxpr():
    def backward(fn):
        eqns = jax.make_jaxpr(fn)(1.0).eqns
        return any(private.is_backward(eqn.source_info.name_stack.stack) for eqn in eqns)

    assert backward(jax.grad(jnp.sin)) and not backward(jnp.sin)


def test_no_other_file_imports_private_api():
    for path in Path(private.__file__).parent.glob("*.py"):
        assert path.name == "private.py" or not re.search(r"\b_src\b", path.read_text()), path
