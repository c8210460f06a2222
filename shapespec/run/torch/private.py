"""Every use of torch's private API. `tests/run/torch/test_private.py` pins each."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from importlib import import_module
from types import FunctionType
from typing import Any, TypeAlias

import torch
from torch.optim import optimizer as _optimizer
from torch.utils import _foreach_utils, _python_dispatch, _pytree
from torch.utils._device import DeviceContext, _device_constructors

from shapespec.run.kernel.patches import Patches

_C: Any = torch._C
Overload: TypeAlias = "torch._ops.OpOverload[..., Any]"  # such as `aten.add.Tensor`
Packet: TypeAlias = "torch._ops.OpOverloadPacket[..., Any]"  # such as `aten.add`

aten: Any = torch.ops.aten
TensorBase: Any = _C.TensorBase
TensorMeta = torch._C._TensorMeta
DisableTorchFunction: Any = _C.DisableTorchFunction
no_torch_function: Any = _C._disabled_torch_function_impl
no_python_dispatch: Any = _C._DisableTorchDispatch
make_wrapper: Any = torch.Tensor._make_wrapper_subclass
push_function_mode: Callable[[Any], None] = _C._push_on_torch_function_stack
pop_function_mode: Callable[[], Any] = _C._pop_torch_function_stack
flash_attention: Any = aten._scaled_dot_product_flash_attention.default
math_attention: Any = aten._scaled_dot_product_attention_math.default
efficient_attention: Any = aten._scaled_dot_product_efficient_attention.default
pad_packed_sequence: Any = torch._pad_packed_sequence
parse_to: Any = _C._nn._parse_to
is_transformed: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
has_transforms: Callable[[], bool] = _C._are_functorch_transforms_active
dynamo_callback: Callable[[], object] = _C._dynamo.eval_frame.get_eval_frame_callback
as_class: Callable[..., torch.Tensor] = TensorBase._make_subclass
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
rebuild_sparse: Callable[..., torch.Tensor] = torch._utils._rebuild_sparse_tensor
SPARSE_VALIDATORS = (
    torch._validate_sparse_coo_tensor_args,
    torch._validate_sparse_compressed_tensor_args,
)
LinAlgError: type[Exception] = _C._LinAlgError
_BUILT_IN_NODES = {cls for cls in vars(_C._functions).values() if isinstance(cls, type)}
FACTORIES: frozenset[Any] = frozenset(_device_constructors())

# A dispatch key above autograd that no supported backend uses: it carries CUDA's autocast rules.
_SPARE_KEY_NAME = "AutocastIPU"
_SPARE_KEY = getattr(_C.DispatchKey, _SPARE_KEY_NAME)
_SPARE_KEY_SET = _C.DispatchKeySet(_SPARE_KEY)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and the wrapper would cost an import and 2 µs an op


@contextmanager
def plain_torch() -> Iterator[None]:
    """Run real kernels on real tensors, out of sight of every mode and of autocast."""
    with DisableTorchFunction(), no_python_dispatch(), _C._DisableAutocast():
        yield


class _GlobalsWithoutOverrides(dict[str, object]):
    """A module's live globals, in which no argument seems to have a `__torch_function__`."""

    def __init__(self, real: dict[str, object]) -> None:
        super().__init__({name: value for name, value in real.items() if name.startswith("__")})
        for suffix in ("", "_unary", "_variadic"):
            self[f"has_torch_function{suffix}"] = lambda *_: False
        self._real = real

    def __missing__(self, name: str) -> object:
        return self._real[name]


@lru_cache(maxsize=1024)
def _without_override_check(function: FunctionType) -> FunctionType:
    names = _GlobalsWithoutOverrides(function.__globals__)
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _redispatch_copy(
    function: FunctionType, types: object, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    return _without_override_check(function)(*args, **kwargs)


# Runs the body of a Python function of torch's, past the check that hands it to the modes.
redispatch: Callable[..., Any] = getattr(torch.overrides, "redispatch_function", _redispatch_copy)


def schema_of(op: Any) -> Any:
    return op._schema


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def inner_tensors(tensor: torch.Tensor) -> list[Any]:
    """What a wrapper holds, such as a DTensor or an argument inside `vmap`."""
    if is_transformed(tensor):
        return [_C._functorch.get_unwrapped(tensor)]
    if not _python_dispatch.is_traceable_wrapper_subclass(tensor):
        return []
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [value for value in inner if isinstance(value, torch.Tensor)]


def relays_cpp_device(func: object, kwargs: dict[str, object]) -> bool:
    """C++ says "cpu" for "the input's device", and a wrapper such as DTensor passes that on."""
    return isinstance(func, torch._ops.OpOverload) and str(kwargs.get("device")) == "cpu"


def default_device() -> torch.device | None:
    """What `with torch.device(...)` or `set_default_device` has chosen."""
    for position in reversed(range(_C._len_torch_function_stack())):
        mode = _C._get_function_stack_at(position)
        if isinstance(mode, DeviceContext):
            device: torch.device = mode.device
            return device
    return None


@contextmanager
def function_mode_entered(mode: object) -> Iterator[None]:
    """Put a mode on this thread's stack, and leave the stack and default device as they were."""
    holder = vars(torch._GLOBAL_DEVICE_CONTEXT)
    held = dict(holder)  # torch 2.9 tells an absent `device_context` from one that is None
    before = [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]
    current = torch.utils._device.CURRENT_DEVICE
    push_function_mode(mode)
    try:
        yield
    finally:
        while _C._len_torch_function_stack():
            pop_function_mode()
        for earlier in before:
            push_function_mode(earlier)
        holder.clear()
        holder.update(held)
        torch.utils._device.CURRENT_DEVICE = current


@contextmanager
def dispatch_mode_entered(mode: DispatchMode) -> Iterator[None]:
    """Unlike `with mode`, this keeps no process-wide flags, so threads may end in any order."""
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


def set_geometry(
    tensor: torch.Tensor, shape: object, strides: object, offset: int, nbytes: int
) -> None:
    """Change a wrapper's sizes in place, as `unsqueeze_` or a resized `out=` does."""
    included = _C._meta_in_tls_dispatch_include()
    with no_python_dispatch():
        _C._set_meta_in_tls_dispatch_include(True)
        try:
            storage = storage_without_memory(nbytes)
            aten.set_.source_Storage_storage_offset(tensor, storage, offset, shape, strides)
        finally:
            _C._set_meta_in_tls_dispatch_include(included)


def storage_without_memory(nbytes: int) -> Any:
    return TensorBase.untyped_storage(make_wrapper(_Sized, (nbytes,), dtype=torch.uint8))


class _Sized(torch.Tensor):
    """Lends its storage, which is a CPU storage with a size and no memory."""

    @classmethod
    def __torch_dispatch__(cls, *args: object, **kwargs: object) -> Any:
        return NotImplemented


def make_sparse_wrapper(
    cls: type, shape: tuple[int, ...], dtype: torch.dtype, layout: torch.layout
) -> Any:
    """C++ tells the compressed layouts apart only by asking the wrapper."""
    options = {"layout": layout, "dispatch_layout": layout is not torch.sparse_coo}
    return make_wrapper(cls, shape, [0] * len(shape), dtype=dtype, device="cpu", **options)


def assemble_sparse(
    layout: torch.layout, parts: list[torch.Tensor], shape: tuple[int, ...], is_coalesced: bool
) -> torch.Tensor:
    """A real sparse tensor on the memory of its indices and values, which go unchecked."""
    options = {"dtype": parts[-1].dtype, "layout": layout, "device": torch.device("cpu")}
    make: Callable[..., torch.Tensor] = aten._sparse_compressed_tensor_unsafe
    if layout is torch.sparse_coo:
        make = partial(aten._sparse_coo_tensor_unsafe, is_coalesced=is_coalesced)
    return make(*parts, shape, **options)


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchange data and class. Unlike `torch.utils.swap_tensors`, weak references may exist."""
    _C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's live tables of parameters and of buffers."""
    return module._parameters, module._buffers


def watch_module_moves(patches: Patches, seen: Callable[[torch.nn.Module], None]) -> None:
    """Call `seen` before a module is moved or cast."""

    def around(
        original: Callable[..., Any], module: torch.nn.Module, /, *args: object, **kwargs: object
    ) -> Any:
        seen(module)
        return original(module, *args, **kwargs)

    patches.wrap(torch.nn.Module, "_apply", around)


def wrap_module_calls(patches: Patches, around: Callable[..., object]) -> None:
    patches.wrap(torch.nn.Module, "_call_impl", around)


def is_initialised(module: torch.nn.Module) -> bool:
    return "_modules" in vars(module)


def wrap_clipping(patches: Patches, around: Callable[..., None]) -> None:
    """The second half of `clip_grad_norm_`, which it calls with the parameters and the limit."""
    patches.wrap(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", around)


def wrap_adam_s_lists(patches: Patches, around: Callable[..., object]) -> None:
    """The first half of its step, which gathers the weights, gradients and state of a group."""
    patches.wrap(torch.optim.Adam, "_init_group", around)


def add_one(counts: list[torch.Tensor]) -> None:
    torch._foreach_add_(counts, torch.ones((), device="cpu"), alpha=1)


def saved_axes(node: Any, rank: int) -> list[int]:
    """Those of a softmax, a transpose or a permute, which autograd gives as unsigned numbers."""
    names = "_saved_dim", "_saved_dim0", "_saved_dim1"
    saved = getattr(node, "_saved_dims", None) or [
        getattr(node, n) for n in names if hasattr(node, n)
    ]
    return [(axis - (axis >> 63 << 64) if axis > 0 else axis) % max(rank, 1) for axis in saved]


def input_shape(node: Any, number: int) -> tuple[int, ...]:
    """Of a result of the operation that an autograd node stands for."""
    return tuple(node._input_metadata[number].shape)


def running_node_number() -> int | None:
    """Autograd numbers its nodes as the forward pass makes them."""
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def numbers_between(outputs: Sequence[Any], inputs: Sequence[Any]) -> list[int]:
    """Those of the nodes that a backward pass runs. Without `inputs`, it goes to all leaves."""

    def node_of(end: Any) -> Any:
        if not isinstance(end, torch.Tensor):
            return end.node
        return end.grad_fn if end.grad_fn is not None else id(end)

    users: dict[Any, list[Any]] = {node: [] for node in map(node_of, outputs)}
    for node in (pending := [each for each in users if type(each) is not int]):
        for earlier, _ in node.next_functions:
            if earlier is not None:
                is_leaf = type(earlier) is _C._functions.AccumulateGrad
                key = id(earlier.variable) if is_leaf else earlier
                if key not in users and not is_leaf:
                    pending.append(earlier)
                users.setdefault(key, []).append(node)
    if inputs:
        pending = [*dict.fromkeys(x for end in inputs for x in users.get(node_of(end), ()))]
        seen = set(pending)
        for node in pending:
            pending += (new := [x for x in dict.fromkeys(users[node]) if x not in seen])
            seen.update(new)
    return list(map(number_of, pending))


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def wrap_backward(patches: Patches, around: Callable[..., Any]) -> None:
    patches.wrap(torch.autograd, "_engine_run_backward", around)
    patches.set(torch.autograd.Variable, "_execution_engine", _Engine())


class _Engine(_C._ImperativeEngine):  # type: ignore[misc]
    """It sends a direct call, as of a pipeline, the way that torch's own take."""

    @property
    def run_backward(self) -> Any:
        # With a frame of ours in between, the engine's errors would be taken for ours.
        is_own = sys._getframe(1).f_globals is vars(torch.autograd.graph)
        return super().run_backward if is_own else _run_engine


def _run_engine(
    tensors: object,
    grad_tensors: object,
    keep_graph: bool,
    create_graph: bool,
    inputs: object = (),
    allow_unreachable: bool = False,
    accumulate_grad: bool = False,
    **flags: object,
) -> object:
    flags |= {"allow_unreachable": allow_unreachable, "accumulate_grad": accumulate_grad}
    run = vars(torch.autograd)["_engine_run_backward"]
    return run(tensors, grad_tensors, keep_graph, create_graph, inputs, **flags)


def is_plain_backward(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the engine is to accumulate into all leaves, with nobody looking on."""
    is_watched = torch.is_anomaly_enabled() or has_other_modes() or has_transforms()
    return len(args) == 4 and not (args[2] or args[3] or is_watched) and kwargs["accumulate_grad"]


def describe_graph(root: Any, first: int, facts: list[Any]) -> list[Any] | None:
    """Add its nodes and edges to `facts`, and return its leaves.

    None unless all nodes are torch's own, and have numbers from `first` on.
    """
    leaves, pending, places = [], [root], {root: 0}
    for node in pending:
        cls = type(node)
        if cls is _C._functions.AccumulateGrad:
            leaves.append(node.variable)
            continue
        if cls not in _BUILT_IN_NODES or (number := node._sequence_nr() - first) < 0:
            return None
        facts += cls, number
        for earlier, result in node.next_functions:
            if earlier is not None and earlier not in places:
                places[earlier] = len(pending)
                pending.append(earlier)
            facts += places.get(earlier), result
    return leaves


def graph_behind(
    tensor: torch.Tensor, operands: Sequence[torch.Tensor], first: int
) -> tuple[set[int], list[torch.Tensor]] | None:
    """The places of the operands at which a tensor's graph ends, and the tensors that it saves.

    None if it leads elsewhere, or has a node with Python of the job's or a sparse gradient.
    """
    ends: dict[object, int] = {}
    for place, each in enumerate(operands):
        ends.setdefault((each.grad_fn, each.output_nr) if each.grad_fn else id(each), place)
    places, saved, seen = set[int](), list[Any](), set[Any]()
    pending: list[tuple[Any, int]] = [(tensor.grad_fn, tensor.output_nr)]
    for node, number in pending:
        cls = type(node)
        end = id(node.variable) if cls is _C._functions.AccumulateGrad else (node, number)
        if end in ends:
            places.add(ends[end])
        elif node is not None and node not in seen:
            seen.add(node)
            maker = getattr(cls, "_forward_cls", cls).__module__
            is_known = cls in _BUILT_IN_NODES or maker.startswith("shapespec.")
            is_sparse = any(getattr(node, f"_saved_sparse{x}", False) for x in ("", "_grad"))
            if not is_known or is_sparse or type(end) is int or node._sequence_nr() < first:
                return None
            names = (
                name.removeprefix("_raw") for name in vars(cls) if name.startswith("_raw_saved")
            )
            for value in (getattr(node, name) for name in names):
                saved += value if isinstance(value, tuple) else [value]
            saved += getattr(node, "saved_tensors", ())
            pending += node.next_functions
    return places, [each for each in saved if each is not None]


def trust_nodes_of(function: Any) -> None:
    """Let `describe_graph` take the nodes of a `Function` of ours for torch's own."""
    _BUILT_IN_NODES.add(function._backward_cls)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_unobserved() -> bool:
    """Whether no mode, transformation or hook of the job's would see an operator."""
    is_watched = (
        _C._len_torch_dispatch_stack() != 1 or has_transforms() or torch.is_anomaly_enabled()
    )
    is_watched = is_watched or _C._is_tracing() or torch.autograd.forward_ad._current_level >= 0
    return not (is_watched or has_saved_tensor_hooks()) and _C._len_torch_function_stack() <= 2


def modes() -> tuple[Hashable, ...]:
    """The settings that decide what an operator does."""
    return (
        *(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        *(torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cuda", "cpu")),
        *(_C._get_flash_sdp_enabled(), _C._get_mem_efficient_sdp_enabled()),
        *(_C._get_math_sdp_enabled(), _C._get_deterministic_algorithms()),
        *map(_C._get_function_stack_at, range(_C._len_torch_function_stack())),
    )


def with_undefined_gradient(tensor: torch.Tensor) -> Any:
    """An alias that hands no gradient on, as `gradcheck` makes to test each of torch's nodes."""
    with DisableTorchFunction(), torch.enable_grad():
        return _C._functions.UndefinedGrad()(tensor)


def hooks_of(leaf: torch.Tensor) -> list[Any]:
    before, after = leaf._backward_hooks, leaf._post_accumulate_grad_hooks
    return [*(before or {}).values(), *(after or {}).values()]


def has_global_hooks_or_modes() -> bool:
    modules = torch.nn.modules.module
    hooks = modules._global_forward_hooks or modules._global_forward_pre_hooks
    return bool(
        hooks or torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()
    )


def on_gradient_hook(patches: Patches, action: Callable[[], None]) -> None:
    """Call `action` when a tensor or a node gets a hook, or saved tensors do."""

    def new_handle(original: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        if sys._getframe(2).f_code.co_name in ("register_hook", "_register_hook"):
            action()
        original(*args, **kwargs)

    def push(original: Callable[..., None], /, *args: object) -> None:
        action()
        original(*args)

    patches.wrap(torch.utils.hooks.RemovableHandle, "__init__", new_handle)
    patches.wrap(_C._autograd, "_push_saved_tensors_default_hooks", push)


def allow_foreach(patches: Patches, classes: list[Any], group: Callable[..., Any]) -> None:
    """Let optimizers pick their multi-tensor kernels for our classes, as they do on a GPU."""
    for supported in (_foreach_utils._foreach_supported_types, _optimizer._foreach_supported_types):
        for cls in classes:
            supported.append(cls)
            patches.callback(supported.remove, cls)
    patches.replace(_C, "_group_tensors_by_device_and_dtype", group)


def stub_cuda_internals(patches: Patches, exchange_device: Callable[[int], int]) -> None:
    patches.set(torch.cuda, "_initialized", True)  # checkpointing saves the RNG state only if so
    for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
        for name in ("_lazy_init", "_lazy_call", "_sleep"):
            if hasattr(module, name):
                patches.replace(module, name, lambda *_, **__: None)
    patches.replace(torch.cuda, "_exchange_device", exchange_device)
    patches.replace(torch.cuda, "_maybe_exchange_device", exchange_device)
    patches.replace(_C, "_get_accelerator", lambda *_: torch.device("cuda"))
    patches.set(_C, "_cuda_clearCublasWorkspaces", lambda: None)


def built_for() -> list[str]:
    """The architectures in a CUDA build, such as `sm_90`, which it tells without a GPU."""
    flags = getattr(_C, "_cuda_getArchFlags", str)() or ""
    return [name for name in flags.split() if name.startswith(("sm_", "compute_"))]


def plugin_device() -> str:
    """The name that a plug-in, such as `torch_npu`, has given its devices."""
    return str(_C._get_privateuse1_backend_name())


def replace_kernel_compiler(patches: Patches, compiler: Callable[..., object]) -> None:
    patches.replace(torch.cuda, "_compile_kernel", compiler)


def cuda_autocast_ops() -> list[str]:
    """The operators that this torch autocasts on CUDA; a CPU build knows them too."""
    names = _C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def register_above_autograd(patches: Patches, kernels: dict[Any, Callable[..., Any]]) -> None:
    """Register kernels that run where autocast's do, so inside composite operators too."""
    fallback, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    patches.callback(fallback._destroy)
    patches.callback(library._destroy)
    patches.callback(enable_spare_kernels, False)
    fallback.fallback(torch.library.fallthrough_kernel, _SPARE_KEY_NAME)
    for op, kernel in kernels.items():
        library.impl(op, kernel, _SPARE_KEY_NAME)


def enable_spare_kernels(enabled: bool) -> None:
    _C._dispatch_tls_set_dispatch_key_included(_SPARE_KEY, enabled)
    _C._dispatch_tls_set_dispatch_key_excluded(_SPARE_KEY, not enabled)


def without_spare_key(compute: Callable[..., Any], /, *args: object) -> Any:
    """For an operator that takes a graph, which does not fall through an unknown key."""
    return compute(*args).remove(_SPARE_KEY)


def without_spare_kernels() -> Any:
    return _C._ExcludeDispatchKeyGuard(_SPARE_KEY_SET)


def wrap_make_subclass(patches: Patches, around: Callable[..., Any]) -> None:
    original = torch.Tensor._make_subclass
    patches.set(
        torch.Tensor, "_make_subclass", staticmethod(lambda *a, **k: around(original, *a, **k))
    )


def keep_wrappers_off_the_gpu(patches: Patches) -> None:
    """A wrapper of our tensors is a CPU tensor to C++ too, or autograd would call the driver."""

    def make(cls: type, *args: object, **kwargs: object) -> Any:
        if hasattr(cls, "__tensor_flatten__"):
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = "cpu"
            args = tuple(torch.device("cpu") if _is_gpu(x) else x for x in args)
        return make_wrapper(cls, *args, **kwargs)

    patches.set(torch.Tensor, "_make_wrapper_subclass", staticmethod(make))


def _is_gpu(value: object) -> bool:
    return isinstance(value, torch.device) and value.type == "cuda"


@contextmanager
def function_mode_restored(cls: type) -> Iterator[None]:
    """Switch a mode on again, below a call that it handles or that has switched it off."""
    with ExitStack() as stack:
        if _C._is_torch_function_all_disabled():
            stack.enter_context(_C._EnableTorchFunction())
            stack.enter_context(_C.DisableTorchFunctionSubclass())
        modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
        if not any(isinstance(mode, cls) for mode in modes):
            push_function_mode(cls())
            stack.callback(pop_function_mode)
        yield


def wrap_jagged(
    patches: Patches, around: Callable[..., Any], choose_attention: Callable[..., Any]
) -> None:
    """Call `around(implementation, args, kwargs)` for each operator on a jagged tensor."""

    def lookup(original: Callable[..., Any], op: object, /, *args: object, **kwargs: object) -> Any:
        found = original(op, *args, **kwargs)
        return found and (lambda *args, **kwargs: around(found, args, kwargs))

    def function(
        original: Callable[..., Any], func: Callable[..., Any], /, *args: object, **kwargs: object
    ) -> Any:
        return around(partial(original, func), args, kwargs)

    def patch(ops: object) -> None:
        patches.wrap(ops, "lookup_jagged", lookup)
        patches.wrap(ops, "jagged_torch_function", function)
        sdpa = import_module("torch.nested._internal.sdpa")
        patches.wrap(sdpa, "_select_sdp_backend", choose_attention)

    patches.when_imported("torch.nested._internal.ops", patch)


def jagged_attention_fits(backend: str, *arguments: object) -> bool:
    """What torch asks of jagged inputs for "flash", "efficient" or "math", hardware aside."""
    sdpa = import_module("torch.nested._internal.sdpa")
    return bool(getattr(sdpa, f"_can_use_{backend}_sdpa_jagged")(sdpa.SDPAParams(*arguments)))


def add_missing_meta_kernels(patches: Patches) -> None:
    """Those that older releases lack, and for which the real kernel can't stand in."""
    op = aten._weight_norm_interface_backward.default
    if not _C._dispatch_has_kernel_for_dispatch_key(op.name(), "Meta"):
        library = torch.library.Library("aten", "IMPL")
        patches.callback(library._destroy)
        library.impl(op, lambda _, v, g, *__: (torch.empty_like(v), torch.empty_like(g)), "Meta")


def ask_before_tracing(patches: Patches, may_trace: Callable[[], bool]) -> None:
    """Unless `may_trace()`, a compiled function runs as it is written."""

    def patch(dynamo: Any) -> None:
        frames = dynamo.eval_frame
        choose = frames._callback_from_stance
        count = getattr(frames, "set_fullgraph_compiled_frame_count", None)

        def callback_for(callback: object) -> object:
            chosen = choose(callback)
            if not chosen or not patches.apply_here() or may_trace():
                return chosen
            if count is not None and count(-1) >= 0:  # or `fullgraph` would miss its graph
                count(1)
            return None

        patches.set(frames, "_callback_from_stance", callback_for)
        patches.set(frames, "_stance", frames._stance)
        patches.wrap(dynamo, "reset", lambda reset: reset_compiler(patches, reset))

    patches.when_imported("torch._dynamo", patch)


def reset_compiler(patches: Patches, reset: Callable[[], None] | None = None) -> None:
    """Told of a GPU, it would clear CUDA's graphs too."""
    with Patches() as undo, patches.lifted("torch"):
        undo.set(torch.cuda, "_initialized", False)
        (reset or torch._dynamo.reset)()


def check_inductor_options(mode: str | None, options: dict[str, Any] | None) -> None:
    if (mode is None) != (options is None):  # `torch.compile` itself refuses both
        own = {k: v for k, v in (options or {}).items() if k not in ("guard_filter_fn", "use_aoti")}
        torch._TorchCompileInductorWrapper(mode, own, None)


def donates_buffers() -> bool:
    return bool(import_module("torch._functorch.config").donated_buffer)


def skip_rejection_sampling(patches: Patches, is_known: Callable[[torch.Tensor], bool]) -> None:
    """`trunc_normal_` redraws until no value is outside its bounds, which we can't see."""

    def around(
        original: Callable[..., Any], tensor: torch.Tensor, /, *args: object, **kwargs: object
    ) -> Any:
        if is_known(tensor):
            return original(tensor, *args, **kwargs)
        with torch.no_grad():
            return tensor.normal_()

    patches.wrap(torch.nn.init, "_no_grad_trunc_normal_", around)


def keep_determinism(patches: Patches) -> None:
    """The public setter imports the compiler."""
    enabled, warns = (
        _C._get_deterministic_algorithms(),
        _C._get_deterministic_algorithms_warn_only(),
    )
    patches.callback(_C._set_deterministic_algorithms, enabled, warn_only=warns)


def wrap_tensor_rebuilding(patches: Patches, place: Callable[[torch.Tensor], Any]) -> None:
    """Pass each tensor that is unpickled through `place`."""
    patches.wrap(torch._utils, "_rebuild_tensor", lambda original, *args: place(original(*args)))


def import_lazy_modules() -> None:
    """What torch imports on the first optimizer, meta kernel or process group: seconds of work."""
    for name in (
        "_dynamo",
        "fx.experimental.symbolic_shapes",
        "testing._internal.distributed.fake_pg",
    ):
        import_module(f"torch.{name}")


def has_only_our_modes() -> bool:
    return bool(_C._len_torch_dispatch_stack() == 1 == _C._len_torch_function_stack())


def take_modes() -> tuple[object, object]:
    return pop_function_mode(), _C._pop_torch_dispatch_stack(None)


def put_modes(modes: tuple[object, object]) -> None:
    push_function_mode(modes[0])
    _C._push_on_torch_dispatch_stack(modes[1])


def has_other_modes() -> bool:
    """Whether the job has a dispatch mode of its own, such as a counter of FLOPs."""
    return bool(_C._len_torch_dispatch_stack() > 1)


def in_fake_mode() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def is_composite(op: Any) -> bool:
    """Whether an operator is only ever run as the operators that it is made of."""

    def has_kernel(key: str) -> bool:
        return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), key))

    if not _C._dispatch_has_kernel(op.name()):
        return False
    own_kernels = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return has_kernel("CompositeImplicitAutograd") and not any(map(has_kernel, own_kernels))


def decompose(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with DisableTorchFunction():
        return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def has_cpu_kernel(op: Overload) -> bool:
    return bool(_C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"))


def causal_bias_class() -> tuple[type, ...]:
    module = sys.modules.get("torch.nn.attention.bias")
    return () if module is None else (module.CausalBias,)


def plain_causal_bias(patches: Patches, module: Any) -> None:
    """Its constructor makes an empty tensor, which C++ can't adopt under a dispatch mode."""

    def new(cls: type, *_: object) -> Any:
        with plain_torch():
            return TensorBase._make_subclass(cls, torch.empty(0, device="cpu"))

    patches.set(module.CausalBias, "__new__", staticmethod(new))


def on_deterministic_mode(patches: Patches, action: Callable[[], None]) -> None:
    def switch(original: Callable[..., None], mode: bool, **options: object) -> None:
        original(mode, **options)
        if mode:
            action()

    patches.wrap(_C, "_set_deterministic_algorithms", switch)


def is_overload(func: object) -> bool:
    return isinstance(func, torch._ops.OpOverload)


def taken_apart(result: object) -> tuple[list[Any], Callable[[list[Any]], object]]:
    """The leaves of a tree, also of a library's output class, and what builds one like it."""
    leaves, form = _pytree.tree_flatten(result)
    return leaves, lambda others: _pytree.tree_unflatten(others, form)
