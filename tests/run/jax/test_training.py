import itertools
import runpy
import threading
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax import lax, random
from jax.experimental import checkify

from shapespec import InconclusiveError, dry_run
from shapespec.run.kernel.session import current_session
from tests.run.jax.running import clean, only_finding, run

ROOT = Path(__file__).parents[3]
X, Y = np.ones((8, 4), np.float32), np.ones(8, np.float32)
EAGER_AND_JIT = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def weights(*shape):
    return random.normal(random.key(0), shape)


def loss(w, x=X, y=Y):
    return jnp.mean((x @ w - y) ** 2)  # here


def completed(step, steps=3):
    """How many rounds of an endless loop end before the budget stops it."""
    done = []

    def script():
        advance = step()
        while True:
            advance()
            done.append(current_session().budget.steps)

    clean(script, steps=steps)
    return len(done)


@pytest.mark.parametrize(
    "name", ["device_split_last_batch", "recompile_varying_batch_rows", "token_ids_beyond_vocab"]
)
def test_the_fault_cases(name):
    path = ROOT / "tests" / "cases" / f"jax_{name}.py"
    case = runpy.run_path(str(path))
    clean(case["fixed"])
    (finding,) = dry_run(case["faulty"]).findings
    assert "# FAULT" in path.read_text().splitlines()[finding.line - 1]


@EAGER_AND_JIT
def test_a_gradient_is_a_step_without_an_optimizer(wrap):
    assert completed(lambda: lambda: wrap(jax.grad(jax.jit(loss)))(weights(4))) == 3


@EAGER_AND_JIT
def test_an_update_is_a_step_however_many_gradients_it_takes(wrap):
    def step():
        tx = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3))
        w, gradient, update = weights(4), wrap(jax.grad(loss)), wrap(tx.update)
        state = tx.init(w)

        def advance():
            nonlocal w, state
            change, state = update(gradient(w) + gradient(w), state, w)
            w += change

        return advance

    assert completed(step) == 3


def test_linen_with_batch_norm_dropout_and_scanned_layers():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x = nn.BatchNorm(use_running_average=False)(nn.Dense(4)(x))
            return nn.Dropout(0.1, deterministic=False)(x), None

    def step():
        axes, rngs = {"params": 0, "batch_stats": 0}, {"params": True, "dropout": True}
        model = nn.scan(nn.remat(Block), variable_axes=axes, split_rngs=rngs, length=3)()
        variables = model.init(random.key(0), X, None)
        state = TrainState.create(apply_fn=None, params=variables["params"], tx=optax.adam(1e-3))

        def objective(params):
            both = {**variables, "params": params}
            return model.apply(both, X, None, rngs=random.key(1), mutable=True)[0][0].sum()

        train = jax.jit(lambda s: s.apply_gradients(grads=jax.grad(objective)(s.params)))
        states = [state]
        return lambda: states.append(train(states.pop())) or int(states[0].step)

    assert completed(step) == 3


def test_nnx_with_a_model_made_before_the_run():
    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))

    def step():
        copy, metrics = nnx.clone(model), nnx.metrics.Average()
        optimizer = nnx.Optimizer(copy, optax.adam(1e-3), wrt=nnx.Param)

        @nnx.jit
        def train(model, optimizer, metrics):
            value, grads = nnx.value_and_grad(lambda m: m(X).sum())(model)
            optimizer.update(model, grads)
            metrics.update(values=value)

        return lambda: (train(copy, optimizer, metrics), f"{metrics.compute():.3f}")

    assert completed(step) == 3
    assert np.isfinite(model(X)).all()


def test_a_loop_with_no_step_ends(monkeypatch):
    monkeypatch.setattr("shapespec.run.kernel.budget.OPS_PER_STEP", 200)
    assert completed(lambda: lambda: jnp.negative(X)) > 100


def test_nothing_is_compiled_or_allocated():
    compiles = []

    def listen(event, *args, **kwargs):
        compiles.append("backend_compile" in event or "mlir" in event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        report, shape = run(lambda: (weights(2**20, 2**20) @ jnp.ones((2**20, 3))).shape)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert shape == (2**20, 3) and report.peak_bytes > 2**42
    assert compiles and not any(compiles)


def test_logging_gets_drawn_values_that_are_listed(capsys):
    def script():
        value, vector = loss(weights(4)), weights(3)
        print(f"{value:.2f}", "%.1f" % value, value, float(value), round(value.item()), vector)  # noqa: UP031
        host = jax.device_get({"v": vector.block_until_ready()})
        return np.mean([value, value]).shape, host["v"].shape, len(vector.tolist())

    report, shapes = run(script)
    assert (report.findings, shapes) == ([], ((), (3,), 3))
    assert report.assumptions and len(set(capsys.readouterr().out.split()[1:4])) <= 2


def test_a_healthy_run_has_no_nan():
    def script():
        value = loss(weights(4))
        finite = jax.jit(lambda x: jnp.isfinite(x).all())(value)
        return [bool(x) for x in (jnp.isnan(value).any() | jnp.isinf(value), finite, ~finite)]

    assert clean(script) == [False, True, False]


def test_checkify_passes_on_weights_and_fails_on_known_data():
    @checkify.checkify
    def positive(x):
        checkify.check((x > 0).all(), "not positive")

    clean(lambda: positive(weights(4))[0].throw())
    only_finding(lambda: positive(jnp.arange(4))[0].throw(), "exception")  # here


def sized_by_int(w):
    return jnp.ones(int(w.argmax()))


UNKNOWN_SIZES = {
    "mask": lambda w: w[w > 0],
    "nonzero": jnp.nonzero,
    "unique": jnp.unique,
    "zeros": lambda w: jnp.zeros(w.argmax()),
    "arange": lambda w: jnp.arange(w.argmax()),
    "slice": lambda w: w[: w.argmax()],
    "reshape": lambda w: w.reshape(w.argmax(), -1),
    "int": sized_by_int,
    "item": lambda w: (lambda n: jnp.ones(n))(w.argmax().item()),
    "item slice": lambda w: (lambda n: w[:n])(w.argmax().item()),
    "bincount": lambda w: jnp.bincount(w.argsort()),
    "tile": lambda w: jnp.tile(w, w.argmax()),
    "repeat": lambda w: jnp.repeat(w, w.astype(int)),
}


@pytest.mark.parametrize("name", UNKNOWN_SIZES)
def test_a_shape_that_depends_on_weights_is_that_of_the_drawn_values(name):
    def script():
        w = jnp.abs(weights(60)).at[:2].set(-1) if name != "mask" else weights(60)
        w = (w + 1).at[7:].multiply(0.0) if name in ("reshape", "repeat") else w
        return np.shape(UNKNOWN_SIZES[name](w)), np.asarray(w)

    report, (shape, drawn) = run(script)
    assert report.status == "ok" and any("drawn" in text for text in report.assumptions)
    assert shape == np.shape(UNKNOWN_SIZES[name](jnp.asarray(drawn)))


def test_an_unknown_scalar_works_wherever_a_traced_one_does():
    def script():
        w = weights(4)
        n = w.argmax()
        uses = w[n], w**n, jnp.roll(w, n), w.at[n].set(0), lax.dynamic_slice(w, (n,), (2,))
        more = random.fold_in(random.key(0), n), jnp.full(2, n), jnp.linspace(0, n, 3), w[n.item()]
        loop = lax.fori_loop(0, n, lambda _, x: x + 1, w)
        return [x.shape for x in (*uses, *more, loop, jnp.array([n, n]), jnp.clip(w, 0, n))]

    assert clean(script) == script()


FAULTS = {
    "shape-mismatch": lambda: jax.jit(lambda w: w @ w)(weights(3, 4)),  # here
    "dtype-mismatch": lambda: lax.add(weights(3), jnp.arange(3)),  # here
    "exception": lambda: jax.jit(lambda x: 1 if x > 0 else 0)(1.0),  # here
}


@pytest.mark.parametrize("code", FAULTS)
def test_errors_are_the_real_ones_with_a_code(code):
    with pytest.raises(TypeError) as real:
        FAULTS[code]()
    assert str(real.value)[:40] in only_finding(FAULTS[code], code).message


def use_after_donation():
    w = weights(4)
    jax.jit(jnp.sin, donate_argnums=0)(w)
    return w + 1  # here


def donate_twice():
    w = weights(4)
    return jax.jit(lambda a, b: (a + 1, b + 2), donate_argnums=(0, 1))(w, w)  # here


@pytest.mark.parametrize("script", [use_after_donation, donate_twice])
def test_donation_faults(script):
    with pytest.raises(RuntimeError, match=r"deleted|donate"):
        script()
    only_finding(script, "exception")


@pytest.mark.parametrize("impl", ["threefry2x32", "unsafe_rbg"])
def test_a_key_can_be_donated_with_the_state(impl):
    def script():
        step = jax.jit(lambda key: jax.random.split(key)[0], donate_argnums=0)
        first = jax.random.key(0, impl=impl)
        return step(step(first)).shape, first.is_deleted()

    assert clean(script) == script()


@EAGER_AND_JIT
def test_a_column_against_a_flat_target(wrap):
    def entropy(w):
        return optax.sigmoid_binary_cross_entropy(X @ w, Y).sum(1).mean()  # here

    for objective in (loss, entropy):
        gradient = wrap(jax.grad(objective))
        finding = only_finding(lambda: gradient(weights(4, 1)), "loss-broadcast")  # noqa: B023
        assert "[8, 8]" in finding.message


@EAGER_AND_JIT
def test_pairs_that_are_meant_pass(wrap):
    def pairs(w):
        flat, column = X @ w, X @ w[:, None]
        kernel = jnp.exp(column - flat)
        return (
            (kernel @ flat).sum() + jnp.abs(flat[:, None] - flat).mean() + (column - column.T).sum()
        )

    clean(lambda: wrap(jax.grad(pairs))(weights(4)))


def calling(sizes):
    def script():
        step = jax.jit(lambda batch: batch["x"].sum())
        for size in sizes:
            step({"x": np.ones((size, 2))})  # here

    return script


def test_recompiling_names_what_varies():
    def static():
        step = jax.jit(lambda x, rate: x * rate, static_argnames="rate")
        for n in range(6):
            step(X, rate=n / 8)  # here

    def fresh():
        for _ in range(6):
            jax.jit(lambda x: x + 1)(X)  # here

    assert (
        "`batch['x']` varies: float32[3, 2]"
        in only_finding(calling(range(3, 9)), "recompile").message
    )
    assert "`rate` varies: 0.0, 0.125" in only_finding(static, "recompile").message
    only_finding(calling(range(16, 80, 8)), "recompile")
    assert "new function" in only_finding(fresh, "recompile").message


@pytest.mark.parametrize(("steps", "codes"), [(1000, []), (1, ["recompile"])])
def test_a_step_of_its_own_for_each_long_trial_is_no_recompile(steps, codes):
    def sweep():
        for rate in range(1, 7):
            w = jnp.zeros((X.shape[1], *Y.shape[1:]))
            step = jax.jit(lambda w, rate=rate: w - jax.grad(loss)(w) / rate)
            for _ in range(steps):
                w = step(w)

    assert [finding.code for finding in dry_run(sweep).findings] == codes


def test_honest_compiles_pass():
    clean(calling([16, 16, 5] * 3))
    clean(calling([8, 16, 24, 32, 40, 48] * 2))
    clean(calling([4, 8, 16, 32, 64, 128]))
    clean(lambda: [jnp.sum(np.ones(n)) for n in range(9)])
    clean(lambda: [jax.jit(loss)(weights(4)) for _ in range(9)])
    clean(lambda: jax.tree.map(jax.jit(lambda x: x + 1), [np.ones(n) for n in range(9)]))


def test_real_jax_is_untouched_afterwards():
    step, w = jax.jit(loss, donate_argnums=()), jnp.arange(4.0)
    before = float(step(w)), jax.devices(), dict(jax.config.values)

    def script():
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_default_matmul_precision", "float32")
        jax.set_mesh(jax.make_mesh((4,), ("data",)))
        return step(np.asarray(w)), jnp.arange(3, dtype="int32"), optax.sgd(1.0)

    unknown, known, optimizer = clean(script, ranks=4)
    assert (float(step(w)), jax.devices(), dict(jax.config.values)) == before
    assert jax.sharding.get_abstract_mesh().empty
    assert (known + 1).tolist() == jax.jit(lambda x: x + known)(1).tolist() == [1, 2, 3]
    assert optimizer.update(w, optimizer.init(w))[0].tolist() == [0, -1, -2, -3]
    with pytest.raises(InconclusiveError, match="dry run"):
        unknown + 1
    assert clean(lambda: type(step(w)).__name__) == "AbstractArray"


def test_a_run_without_jax_work_reports_no_memory():
    report, _ = run(lambda: None)
    assert report.peak_bytes == 0 and "memory" not in report.sections


def test_threads_refs_callbacks_and_ahead_of_time_compiling():
    def script():
        made = []
        thread = threading.Thread(target=lambda: made.append(weights(2**20, 2**20)))
        thread.start()
        thread.join()
        ref = jax.new_ref(jnp.zeros(3))
        ref[0] = 1.0
        jax.jit(lambda r: r.__setitem__(..., r[...] + 1))(ref)
        jax.jit(lambda x: jax.debug.print("{}", x))(1.0)
        compiled = jax.jit(loss).lower(jax.ShapeDtypeStruct((4,), "float32")).compile()
        assert compiled.cost_analysis()["flops"] and compiled(weights(4)).shape == ()
        assert (made[0].ndim, jax.freeze(ref).shape) == (2, (3,))
        compiled(weights(5))  # here

    only_finding(script, "shape-mismatch", max_memory="64TiB")


def test_memory_counts_live_arrays_and_donation():
    def script(donate):
        w = weights(1000, 1000)
        step = jax.jit(jnp.sin, donate_argnums=donate)
        for _ in itertools.repeat(None, 5):
            w = step(w)

    kept, donated = (dry_run(lambda d=d: script(d)) for d in ((), 0))
    assert (kept.peak_bytes // 10**5, donated.peak_bytes // 10**5) == (80, 40)
    assert not kept.memory["lower_bound"]
