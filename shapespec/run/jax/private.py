"""Every use of private API of JAX. `test_private.py` pins each of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import import_module
from types import CodeType
from typing import TYPE_CHECKING, Any

import jax

from shapespec.run.jax.jaxprs import Equation

if TYPE_CHECKING:
    from shapespec.run.kernel.patches import Patches

JAX_ROOT = os.path.dirname(jax.__file__) + os.sep
INTERNALS = JAX_ROOT + "_src" + os.sep

# The functions that a dry run wraps, by their role.
HOOKS = {
    "call": ("pjit", "_run_python_pjit"),
    "execute": ("pjit", "_pjit_call_impl_python"),
    "compile": ("interpreters.pxla", "MeshComputation.compile"),
    "lower": ("stages", "Traced.lower"),
    "device_put": ("dispatch", "_batched_device_put_impl"),
    "put_shards": ("interpreters.pxla", "batched_device_put"),
    "join_shards": ("array", "make_array_from_single_device_arrays"),
    "stage": ("lax.lax", "stage"),
    "reshape": ("lax.lax", "reshape"),
    "full": ("lax.lax", "full"),
    "gradient": ("api", "vjp"),
    "get_item": ("numpy.indexing", "rewriting_take"),
    "take": ("numpy.indexing", "_take"),
    "set_item": ("ops.scatter", "_scatter_update"),
    "pmap_devices": ("pmap", "_get_mesh_devices"),
    "dim_equal": ("export.shape_poly", "_DimExpr.__eq__"),
}
# Where the indexing that a user writes turns into primitives, and what is only machinery.
INDEXING_FILES = ("numpy/indexing.py", "lax/slicing.py", "numpy/array_methods.py")
SCATTER_FUNCTIONS = ("_scatter_update", "_scatter_impl")
DYNAMIC_SLICE_FUNCTIONS = ("dynamic_slice", "dynamic_update_slice")
_RANDOM = "random" if os.path.isdir(INTERNALS + "random") else "random.py"  # a file up to 0.10.1
LIBRARY_FOLDERS = ("numpy", "scipy", "nn", "ops", _RANDOM, "image", "third_party", "cudnn")
PLAIN_READERS = ("_device_get", "_assert_numpy_allclose")  # they want values, but for no shape
CHECKIFY_FILE = INTERNALS + "checkify.py"  # whose branches ask whether a check has failed
TRACING_ENTRY = "trace_to_jaxpr"
ONE_HOT = "_one_hot"


def _internal(name: str) -> Any:
    return import_module(f"jax._src.{name}")


_core, _pjit, _dtypes = _internal("core"), _internal("pjit"), _internal("dtypes")
_config, _bridge = _internal("config"), _internal("xla_bridge")
_pxla, _source_info = _internal("interpreters.pxla"), _internal("source_info_util")

_prng = _internal("random.prng" if _RANDOM == "random" else "prng")
if not hasattr(_internal("lax.lax"), "stage"):  # 0.10.0, where `device_put` does its work
    del HOOKS["stage"]
if hasattr(_internal("api"), "_vjp"):  # up to 0.10.1, `grad` calls this and not `vjp`
    HOOKS["gradient"] = ("api", "_vjp")

KeyArray: Any = _prng.PRNGKeyArray
InconclusiveSize: type[Exception] = _core.InconclusiveDimensionOperation
Literal: Any = _core.Literal
SymbolicSize: Any = _internal("export.shape_poly")._DimExpr
UNSPECIFIED: Any = _internal("sharding_impls").UNSPECIFIED
Format: Any = _internal("layout").Format
Shard: Any = _internal("array").Shard

check_bool: Callable[[Any], None] = _core.check_bool_conversion
check_integer: Callable[[Any], None] = _core.check_integer_conversion
check_scalar: Callable[[Any], None] = _core.check_scalar_conversion
default_device: Callable[[], Any] = _pxla.get_default_device
is_top_level: Callable[[], bool] = _core.trace_state_clean
trace_settings: Callable[[], Any] = _config.trace_context  # what JAX keys its own traces by
is_staging: Callable[[], bool] = _core.unsafe_am_i_under_a_jit
jaxprs_in: Callable[[Any], Iterator[Any]] = _core.jaxprs_in_params
physical_aval: Callable[[Any], Any] = _core.physical_aval
with_sharding: Callable[[Any, Any], Any] = _core.update_aval_with_sharding


def hook_target(role: str) -> tuple[Any, str]:
    module, path = HOOKS[role]
    owner, _, name = path.rpartition(".")
    return getattr(_internal(module), owner) if owner else _internal(module), name


def hook(patches: Patches, role: str, around: Callable[..., Any]) -> None:
    if role in HOOKS:
        patches.wrap(*hook_target(role), around)


def register_array_type(
    cls: type, type_of: Callable[[Any], Any], canonical: Callable[[Any], Any]
) -> None:
    """Give a class the methods of an array, and let JAX take its instances."""
    _internal("numpy.array_methods")._set_array_base_attributes(cls, exclude={"item"})
    _core.pytype_aval_mappings[cls] = type_of
    adders = _internal("ad_util").raw_jaxval_adders
    adders[cls] = adders[float]
    register_conversion(cls, canonical)
    mlir = _internal("interpreters.mlir")  # 0.10.0 lowers a constant without converting it first
    mlir.register_constant_handler(cls, lambda x, aval: mlir.ir_constant(canonical(x), aval=aval))
    handlers = _pxla.shard_arg_handlers
    handlers[cls] = lambda arrays, *rest: _pxla.shard_args(*rest, [*map(canonical, arrays)])


def register_conversion(cls: type, convert: Callable[[Any], Any]) -> None:
    if hasattr(_dtypes, "register_canonicalize_value_handler"):
        _dtypes.register_canonicalize_value_handler(cls, convert)
    else:  # 0.10.0
        _dtypes.canonicalize_value_handlers[cls] = convert


def typed_host_array(data: Any, aval: Any) -> Any:
    """A NumPy array that keeps its dtype and its weak type when JAX takes it."""
    return _internal("literals").TypedNdArray(data, aval=aval)


def key_data(keys: Any) -> Any:
    return keys._base_array


def keys_around(data: Any, dtype: Any) -> Any:
    return KeyArray(dtype._impl, data)


def is_threefry(dtype: Any) -> bool:
    return bool(dtype._impl.name == "threefry2x32")


def is_partitionable() -> bool:
    return bool(_config.threefry_partitionable.value)


def key_data_sharding(aval: Any, sharding: Any) -> Any:
    return _internal("sharding_impls").physical_sharding(aval, sharding)


def devices_of(sharding: jax.sharding.Sharding) -> tuple[Any, ...] | None:
    """The devices in their order; None for a sharding over an abstract mesh."""
    return tuple(sharding._device_assignment) if sharding._is_concrete else None


def check_placement(arrays: Sequence[tuple[Any, Any, bool]], params: dict[str, Any]) -> None:
    """Raise as jit does. Each array is an aval, its committed sharding and if that is certain."""
    kinds = _internal("stages").MismatchType
    given = [(sharding, kinds.ARG_SHARDING, None) for _, sharding, _ in arrays if sharding]
    given += [(sharding, kinds.ARG_SHARDING, None) for sharding in params["in_shardings"]]
    given += [(sharding, kinds.OUT_SHARDING, None) for sharding in params["out_shardings"]]
    types = [
        _pjit.create_meta_ty(aval, sharding if certain else None, None, True, False)
        for aval, sharding, certain in arrays
    ]
    _pjit._resolve_in_shardings(types, params["in_shardings"])
    _pxla._get_and_check_device_assignment(given, params["ctx_mesh"])


def check_shards(shards: Sequence[Any], sharding: Any, aval: Any) -> None:
    if len(shards) != sharding.num_devices:
        raise ValueError(f"Expected {sharding.num_devices} per-device arrays, got {len(shards)}")
    check = _internal("array")._validate_shape_and_dtype_for_per_device_arrays
    check(shards, sharding, aval, sharding.shard_shape(aval.shape))


def function_source(function: Any) -> str:
    """Such as "step at train.py:12"."""
    return str(_internal("api_util").fun_sourceinfo(function))


def static_arguments(call: Any, function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a jitted call that were not flattened into arrays, by name."""
    signature = _internal("api_util").fun_signature(function)
    try:
        named = signature.bind(*args, **kwargs).arguments
    except (AttributeError, TypeError):
        return {}
    traced = {name.partition("[")[0].partition(".")[0] for name in call.arg_names}
    return {name: value for name, value in named.items() if name not in traced}


def traced_call(traced: Any) -> tuple[dict[str, Any], list[Any], Any]:
    """The parameters, the constants and the input tree of what `jit(f).trace` returns."""
    return traced._params, traced._consts, traced._in_tree


def run_traced(params: dict[str, Any], args: Sequence[Any]) -> Any:
    return _pjit.jit_p.bind(*args, **params)


def call_equation(params: dict[str, Any]) -> Any:
    """A jitted call as the equation that it would be inside another jaxpr."""
    jaxpr = params["jaxpr"].jaxpr
    outvars = [_core.Var(var.aval) for var in jaxpr.outvars]
    return _core.new_jaxpr_eqn(jaxpr.invars, outvars, _pjit.jit_p, params, _core.no_effects)


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_carry" in params:  # up to 0.10
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def manual_axes(params: dict[str, Any]) -> frozenset[str]:
    """The mesh axes that a `shard_map` splits over."""
    name = "newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"  # in 0.10.0
    return frozenset(params[name])


def current_scopes() -> tuple[Any, ...]:
    return tuple(_source_info.current_name_stack().stack)


def is_transform(scope: object) -> bool:
    return type(scope) is _source_info.Transform


def is_backward(scopes: Sequence[Any]) -> bool:
    return any(is_transform(s) and s.name == "transpose" for s in scopes)


def is_differentiated(scopes: Sequence[Any]) -> bool:
    return any(is_transform(s) and s.name == "jvp" for s in scopes)


def shuffled_size(closed: Any, path: Sequence[Any]) -> int:
    """If the draw at the end of `path` is that of `jax.random.permutation`: of how many items."""
    calls = [closed.jaxpr, *(inner for eqn in path for inner in jaxprs_in(eqn.params))]
    is_shuffle = any(call.debug_info.func_name == "_shuffle" for call in calls)
    return max(path[-1].outvars[0].aval.shape, default=0) if is_shuffle else 0


def probability_of_draw(path: Sequence[Any]) -> float | None:
    """Of a one, if the equation is part of a `jax.random.bernoulli` with a constant probability."""
    draws = (eqn for eqn in path if eqn.params.get("name") == "_bernoulli")
    given: Any = next((eqn.invars[-1] for eqn in draws), None)
    return float(given.val) if type(given) is Literal else None


def frames_of(eqn: Equation) -> Iterator[tuple[CodeType, int]]:
    """The code and line of each frame that was running when `eqn` was traced, innermost first."""
    traceback = eqn.source_info.traceback
    if traceback is not None:
        for code, offset in zip(*traceback.raw_frames(), strict=True):
            yield code, traceback.code_addr2line(code, offset)


@cache
def _cache_key() -> Any:
    context = jax.make_user_context(None)
    return context if hasattr(context, "set_global") else context._obj  # up to 0.10.1


def use_separate_caches(patches: Patches) -> None:
    """No trace or executable is shared with what runs before or after."""
    patches.callback(_cache_key().set_global, _cache_key().get_global())
    _cache_key().set_global(object())


def keep_settings(patches: Patches) -> None:
    """Have `jax.config.update` and `jax.set_mesh` undone."""
    flags = [(holder, _global_value(holder)) for holder in _config.config._value_holders.values()]

    def restore() -> None:
        for holder, value in flags:
            if _global_value(holder) is not value:
                try:
                    holder._set(value)
                except RuntimeError:  # a flag that may only change before a backend starts
                    holder.set_global(value)

    patches.callback(restore)
    for name in ("abstract_mesh_context_manager", "device_context"):
        mesh = getattr(_config, name, None) or getattr(_internal("mesh"), name)  # moved after 0.10
        patches.callback(mesh.set_local, mesh.get_local())


def _global_value(holder: Any) -> Any:
    return holder.get_global() if hasattr(holder, "get_global") else holder.value


def running_device_count() -> int:
    """How many devices JAX has started, which this does not make it do."""
    return int(_bridge.device_count()) if _bridge.backends_are_initialized() else 0


def use_own_cpu_client(patches: Patches, devices: int | None) -> None:
    """Set JAX's backends aside for a CPU client that starts on first use."""

    def backends() -> Any:
        with _bridge._backend_lock:
            if not _bridge._backends:
                make = _internal("lib").xla_client.make_cpu_client
                client = make(num_devices=devices) if devices else _bridge.make_cpu_client()
                _bridge._backends["cpu"] = _bridge._default_backend = client
            return _bridge._backends

    cached = _bridge.get_backend, _bridge.local_devices, _bridge.process_count
    for function in cached:
        function.cache_clear()
        patches.callback(function.cache_clear)
    patches.set(_bridge, "_backends", {})
    patches.set(_bridge, "_default_backend", None)
    patches.replace(_bridge, "backends", backends)


def answer_for_every_platform(patches: Patches, on_use: Callable[[str], None]) -> None:
    """A request for an accelerator gets the devices that there are."""

    def get_backend(original: Any, platform: Any = None) -> Any:
        wanted = platform or _bridge._PLATFORM_NAME.value
        if wanted in ("gpu", "cuda", "rocm", "tpu"):
            on_use(wanted)
            _bridge.backends()
            return _bridge._default_backend
        return original(platform)

    patches.wrap(_bridge, "get_backend", get_backend)
    patches.callback(_bridge.local_devices.cache_clear)
    patches.callback(_bridge.process_count.cache_clear)
