import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import jax_utils
from jax import lax, random
from jax.experimental import pallas
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.run.jax.running import clean, only_finding, run

MODES = pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit])


def mesh_of(count, mode=AxisType.Auto):
    return jax.make_mesh((count,), ("data",), axis_types=(mode,))


def test_ranks_are_devices_although_jax_has_started():
    before = jax.devices()
    counts = clean(lambda: (jax.device_count(), len(jax.local_devices())), ranks=8)
    assert counts == (8, 8) and jax.devices() == jax.local_devices() == before


def test_accelerators_and_a_coordinator_are_stood_in_for():
    def script():
        jax.distributed.initialize()
        return len(jax.devices("gpu")), jax.default_backend()

    report, answers = run(script, ranks=2)
    assert (answers, len(report.assumptions), report.findings) == ((2, "gpu"), 3, [])


def test_cudnn_attention_needs_no_cudnn():
    def script():
        heads = jnp.ones((2, 16, 4, 64), "bfloat16")
        return jax.nn.dot_product_attention(heads, heads, heads, implementation="cudnn").shape

    assert clean(script) == (2, 16, 4, 64)


def test_a_script_that_sets_its_devices_too_late_for_this_process_is_not_blamed():
    jax.devices()
    report, _ = run(lambda: jax.config.update("jax_num_cpu_devices", 3))
    assert report.status == "inconclusive"
    clean(lambda: jax.config.update("jax_num_cpu_devices", 3), ranks=3)
    assert jax.config.jax_num_cpu_devices != 3


PLACINGS = {
    "device_put": lambda x, s: jax.device_put(x, s),  # here
    "in_shardings": lambda x, s: jax.jit(jnp.sin, in_shardings=s)(x),  # here
    "out_shardings": lambda x, s: jax.jit(jnp.sin, out_shardings=s)(x),  # here
    "zeros": lambda x, s: jnp.zeros(x.shape, device=s),  # here
    "callback": lambda x, s: jax.make_array_from_callback(x.shape, s, x.__getitem__),  # here
    "local data": lambda x, s: jax.make_array_from_process_local_data(s, x),  # here
}


@MODES
@pytest.mark.parametrize("name", PLACINGS)
def test_a_batch_has_to_divide_over_the_mesh(name, mode):
    def script(rows):
        x = PLACINGS[name](
            np.ones((rows, 3), "float32"), NamedSharding(mesh_of(4, mode), P("data"))
        )
        return [shard.data.shape for shard in (x * 2).addressable_shards]

    assert clean(lambda: script(8), ranks=4) == [(2, 3)] * 4
    only_finding(lambda: script(6), "shape-mismatch", ranks=4)


@MODES
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_shard_map_sees_each_shard(wrap, mode):
    def body(ids):
        local = ids - 2 * lax.axis_index("data")
        return local, lax.psum(jnp.ones(2)[local], "data")  # here

    def script(ids):
        with jax.set_mesh(mesh_of(4, mode)):
            mapped = jax.shard_map(body, in_specs=P("data"), out_specs=(P("data"), P()))
            return wrap(mapped)(jax.device_put(ids, P("data")))[0].tolist()

    assert clean(lambda: script(np.arange(8)), ranks=4) == [0, 1] * 4
    only_finding(lambda: script(np.arange(8) + 1), "index-range", ranks=4)


def pmapped(devices):
    def step(state, x, key):
        grads = jax.grad(lambda w: (x @ w * random.normal(key)).sum())(state["w"])
        return {"w": state["w"] - lax.pmean(grads, "i"), "step": state["step"] + 1}

    state = jax_utils.replicate({"w": jnp.ones(3), "step": 0})
    train, keys = jax.pmap(step, "i", donate_argnums=0), random.split(random.key(0), devices)
    for _ in range(2):
        state = train(state, np.ones((devices, 2, 3)), keys)  # here
    return int(jax_utils.unreplicate(state)["step"])


def test_pmap():
    assert clean(lambda: pmapped(4), ranks=4) == 2
    only_finding(lambda: pmapped(2), "shape-mismatch", ranks=4)


@pytest.mark.parametrize(
    "script",
    [lambda: mesh_of(8), lambda: jax.pmap(jnp.sin)(np.ones(8))],  # here
    ids=["mesh", "pmap"],
)
def test_too_few_devices_is_an_error_only_if_their_number_was_given(script):
    report, _ = run(script)
    assert report.status == "inconclusive" and "--ranks" in report.findings[0].help
    report, _ = run(script, ranks=4)
    assert [finding.code for finding in report.findings] == ["device-mismatch"]


def test_arguments_on_other_devices_or_with_another_sharding():
    def devices():
        first, second = (jax.device_put(1.0, device) for device in jax.devices())
        return first + second  # here

    def shardings():
        rows, whole = (NamedSharding(mesh_of(2), spec) for spec in (P("data"), P()))
        x = jax.device_put(np.ones(2), rows)
        jax.jit(jnp.sin, in_shardings=whole)(x + 1)  # a guessed sharding is never held against it
        jax.jit(jnp.sin, in_shardings=whole)(x)  # here

    only_finding(devices, "device-mismatch", ranks=2)
    only_finding(shardings, "device-mismatch", ranks=2)


def test_an_array_from_its_shards():
    def script():
        shards = [jax.device_put(np.array([n, 9]), d) for n, d in enumerate(jax.devices())]
        sharding = NamedSharding(mesh_of(2), P("data"))
        return jax.make_array_from_single_device_arrays((4,), sharding, shards).tolist()

    assert clean(script, ranks=2) == [0, 9, 1, 9]


@MODES
def test_the_peak_is_that_of_one_device(mode):
    def script():
        sharding = NamedSharding(mesh_of(8, mode), P("data"))
        w = jax.jit(lambda: jnp.ones((8000, 1000)), out_shardings=sharding)()
        return jax.jit(jnp.sin)(w), jnp.zeros_like(w)

    assert run(script, ranks=8)[0].peak_bytes // 10**5 == 120


def test_replicating_an_array_reuses_its_buffer():
    def script():
        w = jnp.ones((1000, 1000))
        return w, jax.device_put(w, NamedSharding(mesh_of(1), P()))

    assert len({array.unsafe_buffer_pointer() for array in script()}) == 1
    assert run(script)[0].peak_bytes // 10**5 == 40


def test_a_library_is_told_of_a_gpu_and_its_pallas_kernel_is_traced():
    library = {"__name__": "kernels_for_gpus"}
    exec(compile("def ask(d): return d.platform", "/site-packages/k.py", "exec"), library)

    def double(source, target):
        target[...] = 2 * source[...]

    def script():
        out = jax.ShapeDtypeStruct((128,), "float32")
        result = pallas.pallas_call(double, out_shape=out)(jnp.ones(128))
        return library["ask"](jax.devices()[0]), result.shape

    assert clean(script) == ("gpu", (128,))
