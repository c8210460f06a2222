"""Every use of the private API of Dynamo and AOTAutograd."""

from __future__ import annotations

import gc
import hashlib
import inspect
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from traceback import FrameSummary
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch._C._dynamo import guards as _cpp_guards
from torch._dynamo import (
    codegen,
    convert_frame,
    exc,
    guards,
    output_graph,
    source,
    symbolic_convert,
    trace_rules,
    types,
    utils,
    variables,
)
from torch._dynamo.variables import builder, nn_module, optimizer
from torch._guards import CompileId, Guard, TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.symbolic_shapes import (
    ConstraintViolationError,
    GuardOnDataDependentSymNode,
    has_free_symbols,
)
from torch.utils._python_dispatch import _disable_current_modes

from shapespec.run.kernel.patches import Patches, original_of
from shapespec.run.torch import private
from shapespec.run.torch.compiling import stand_ins
from shapespec.run.torch.compiling.twins import DEVICE, FORMULA, TensorGuard, move_to_host
from shapespec.run.torch.engine.functions import AbstractFunctions
from shapespec.run.torch.engine.tensor import AbstractTensor, tensors_in

_C: Any = torch._C
_FrameAction: Any = _C._dynamo.eval_frame._FrameAction
STAND_INS = stand_ins.__file__
_STAND_IN = "shapespec_stand_in"
_OUR_HOOKS = "_StepHooks.before", "_StepHooks.after", "Sites.adopt"
_MAY_BE_MISSED = "Module._call_impl", "Module.__init__"  # in the code that Dynamo writes
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+?)(_at_\d+)+$")
_TENSOR_GUARD = re.compile(r"<tensor guard (\d+)>")
_NEEDS_REAL_TENSORS = re.compile(
    "convert all Tensors to FakeTensors|Cannot access data pointer|no fake impl registered"
)
_SYMBOLS = torch.SymInt, torch.SymFloat
_SOME_GUARD = "a guard failed"
_REFUSALS = (
    exc.Unsupported,
    exc.UserError,
    exc.UncapturedHigherOrderOpError,
    exc.FailOnRecompileLimitHit,
    exc.RecompileError,
    ConstraintViolationError,
    GuardOnDataDependentSymNode,
)


def name_of(code: CodeType) -> str:
    """What follows a graph break goes by the name of its function."""
    found = _RESUMED.match(code.co_name)
    return found[1] if found else code.co_qualname.rpartition("<locals>.")[2]


def as_written(text: str) -> str:
    """With `self.head.bias` for Dynamo's `L['self']._modules['head']._parameters['bias']`."""
    text = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", text)
    return re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text)


def skipped(*, recursively: bool) -> object:
    inside = _FrameAction.SKIP if recursively else _FrameAction.DEFAULT
    return types.ConvertFrameReturn(
        _C._dynamo.eval_frame._FrameExecStrategy(_FrameAction.SKIP, inside)
    )


def code_of(result: Any) -> CodeType | None:
    return result.guarded_code and result.guarded_code.code  # type: ignore[no-any-return]


def with_code(result: Any, code: CodeType) -> object:
    utils.orig_code_map[code] = utils.orig_code_map[result.guarded_code.code]
    result.guarded_code.code = code
    return result


def unguarded(code: CodeType) -> object:
    manager: Any = guards.GuardManagerWrapper()
    manager.diff_guard_root, utils.orig_code_map[code] = manager.root, code.replace()
    return types.wrap_guarded_code(
        types.GuardedCode(code, manager, CompileId(frame_id=None, frame_compile_id=None))
    )


def is_refusal(error: Exception) -> bool:
    """An exception of the job's, or of an operator, is left to the eager run, which says more."""
    if isinstance(error, exc.TorchRuntimeError):
        return _NEEDS_REAL_TENSORS.search(str(error)) is not None
    is_observed = str(error).startswith("Observed exception")
    return isinstance(error, (*_REFUSALS, AutogradRefusal)) and not is_observed


class AutogradRefusal(exc.ShortenTraceback):
    """Dynamo lets this class through as it is."""


def as_refusal(error: Exception) -> Exception | None:
    """For an error that AOTAutograd raises on purpose, about inputs that the graph writes to."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_own = frame.f_globals["__name__"].startswith("torch._functorch._aot_autograd")
    if is_own and "mutat" in str(error):
        return AutogradRefusal(str(error), first_useful_frame=None)
    return None


def is_for_dynamo(error: Exception) -> bool:
    """With these, a backend has Dynamo trace again or break the graph."""
    return isinstance(error, exc.RestartAnalysis | exc.SkipFrame)


def stack_of(error: BaseException) -> Sequence[FrameSummary]:
    return getattr(error, "real_stack", None) or ()


@contextmanager
def unobserved() -> Iterator[None]:
    with private.DisableTorchFunction(), private.no_python_dispatch():
        yield


class Hooks:
    """Dynamo's ways in and out. While it traces, they tell a `Trace` and ask it."""

    def __init__(self, patches: Patches, of_run: Patches, convert: Callable[..., object]) -> None:
        self._trace: Any = None
        self._of_run = of_run
        self._unwrapped: set[object] = set()  # the sources that lead past a wrapper of ours
        self._guards: list[TensorGuard] = []
        self._answers: dict[object, Callable[..., object]] = {}  # our `torch.cuda`, by the real one

        def around(original: Callable[..., object], owner: Any, frame: Any, *more: object) -> Any:
            return convert(partial(original, owner, frame, *more), frame)

        def while_tracing(owner: Any, name: str, hook: Any) -> None:
            def call(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
                if self._trace is None:
                    return original(*args, **kwargs)
                return hook(original, *args, **kwargs)

            patches.wrap(owner, name, call)

        if convert_frame.input_codes.seen:  # a real run starts with an empty cache
            private.reset_compiler(of_run)
        patches.callback(private.reset_compiler, of_run)
        # Dynamo's tables of functions hold our wrappers, if they were made during a run.
        handlers = variables.TorchInGraphFunctionVariable._get_handlers()
        for table in trace_rules.get_torch_obj_rule_map(), handlers:
            table.update({original_of(key): value for key, value in table.items()})
        patches.wrap(convert_frame.CatchErrorsWrapper, "__call__", around)
        patches.set(nn_module, "unpatched_nn_module_call_impl", torch.nn.Module._call_impl)
        translator, function = (
            symbolic_convert.InstructionTranslatorBase,
            variables.UserFunctionVariable,
        )
        logs = symbolic_convert if hasattr(symbolic_convert, "log_graph_break") else translator
        for owner, name, hook in (
            (convert_frame, "_compile", self._compile),
            (convert_frame, "get_and_maybe_log_recompilation_reasons", self._reasons),
            (convert_frame, "exceeds_recompile_limit", self._limit),
            (translator, "starts_line", self._line),
            (logs, "log_graph_break", self._logged_break),
            (exc.Unsupported, "__init__", self._possible_break),
            (output_graph.OutputGraph, "compile_subgraph", self._end_of_graph),
            (output_graph.OutputGraph, "_call_user_compiler", self._backend),
            (output_graph.OutputGraph, "install_subgraph", self._subgraph),
            (output_graph.OutputGraph, "__init__", self._new_graph),
            (codegen.PyCodegen, "__call__", self._load),
            (nn_module, "initialize_lazy_module", self._lazy_module),
            (builder.VariableBuilder, "__call__", self._variable),
            (function, "__init__", self._function),
            (function, "get_code", self._code),
            (variables.TorchInGraphFunctionVariable, "call_function", self._torch_call),
            (variables.TensorVariable, "specialize", self._properties),
            (FakeTensorMode, "from_tensor", self._fake),
            (utils, "run_node", self._run_node),
            (Guard, "create", self._create_guard),
            (_cpp_guards.GuardManager, "add_tensor_match_guard", self._guard_tensor),
            (_cpp_guards.GuardManager, "add_torch_function_mode_stack_guard", stand_ins.ignore),
            (optimizer.OptimizerVariable, "_set_capturable", stand_ins.ignore),
            (torch._ops, "_compute_keyset", private.without_spare_key),
            *((torch.autocast, x, self._as_patched) for x in ("__init__", "__enter__", "__exit__")),
        ):
            while_tracing(owner, name, hook)

    @contextmanager
    def tracing(self, trace: object) -> Iterator[None]:
        """Without our modes. The job's own function modes are traced, as they would be."""
        stack = [private.pop_function_mode() for _ in range(_C._len_torch_function_stack())][::-1]
        with ExitStack() as undo:
            undo.callback(_set_function_modes, stack)
            _set_function_modes([x for x in stack if not isinstance(x, AbstractFunctions)])
            if not private.has_other_modes():  # under which Dynamo compiles nothing
                undo.enter_context(_disable_current_modes())
            undo.enter_context(warnings.catch_warnings(action="ignore"))
            if gc.isenabled():  # it would search the growing graphs again and again
                gc.disable()
                undo.callback(gc.enable)
            undo.enter_context(torch._dynamo.config.patch(run_gc_after_compile=False))
            undo.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.ERROR)
            undo.callback(setattr, self, "_trace", self._trace)
            self._trace = trace
            yield

    def _as_patched(self, original: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        with self._of_run.lifted(None):
            return original(*args, **kwargs)

    def _compile(self, original: Callable[..., Any], code: CodeType, *args: Any, **kw: Any) -> Any:
        try:
            return original(self._trace.without_probes(code), *args, **kw)
        except (exc.Unsupported, exc.UserError) as error:
            if self._trace.passed_limit is None and self._trace.obstacle is None:
                self._trace.note_break(str(error), stack_of(error), is_final=True)
            raise

    def _reasons(self, original: Callable[..., list[str]], /, *args: Any, **kwargs: Any) -> Any:
        self._trace.failed_guard = self._trace.failed_guard or _SOME_GUARD
        try:
            reasons = list(map(self._told, original(*args, **kwargs)))
        except exc.RecompileError as error:
            raise exc.RecompileError(self._told(str(error))) from None
        text = (
            re.sub(r"^\S*\d+/\d+: |\s+#.*| autocast.ipu.\w+| +$", "", reasons[0].splitlines()[0])
            if reasons
            else ""
        )
        if text and self._trace.failed_guard == _SOME_GUARD:
            self._trace.failed_guard = as_written(text)
        return reasons

    def _told(self, reason: str) -> str:
        return _TENSOR_GUARD.sub(lambda found: self._guards[int(found[1])].failure, reason)

    def _limit(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_passed, name = original(*args, **kwargs)
        if is_passed:
            self._trace.passed_limit = getattr(torch._dynamo.config, name)
        return is_passed, name

    def _line(self, original: Callable[..., None], translator: Any, line: int) -> None:
        self._trace.note_line(translator.f_code, line)
        original(translator, line)

    def _logged_break(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        reason = kwargs.get("reason") or next((x for x in args if isinstance(x, str)), "")
        error = kwargs.get("exc") or args[-1]
        stack = kwargs.get("user_stack") or stack_of(error) or TracingContext.extract_stack()
        text = str(error) if isinstance(error, Exception) else reason
        self._trace.note_break(text, stack, is_final=True)
        original(*args, **kwargs)

    def _possible_break(self, original: Any, error: Exception, /, *args: Any, **kw: Any) -> None:
        original(error, *args, **kw)
        self._trace.note_break(str(error), stack_of(error), is_final=False)

    def _end_of_graph(self, original: Any, graph: Any, /, *args: Any, **kwargs: Any) -> object:
        self._trace.is_whole = not (kwargs.get("reason") or args[1]).graph_break
        return original(graph, *args, **kwargs)

    def _backend(self, _: object, graph: Any, module: GraphModule, inputs: list[Any]) -> object:
        for node in module.graph.find_nodes(op="placeholder"):
            node._dynamo_source = node.meta["grapharg"].source
        module._param_name_to_source = graph.param_name_to_source
        module._source_to_user_stacks = graph.source_to_user_stacks
        backend = graph.compiler_fn
        name = getattr(backend, "_compiler_name", None) or getattr(backend, "__name__", "")
        traced = self._trace.backend(module, inputs, name)
        return lambda *args: traced(*args)

    def _subgraph(self, original: Any, graph: Any, name: str, module: GraphModule) -> object:
        """It is run on fake tensors as a whole, where `_run_node` does not see its calls."""
        move_to_host(module)
        return original(graph, name, module)

    def _code(self, original: Callable[..., CodeType], function: object) -> object:
        return self._trace.without_probes(original(function))

    def _new_graph(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._trace.start_over()
        original(*args, **kwargs)

    def _load(self, original: Any, writer: Any, value: Any, *args: Any, **kwargs: Any) -> None:
        """The code that Dynamo writes must call our wrappers, and not what they wrap."""
        found = getattr(value, "source", None)
        original(writer, found.base if found in self._unwrapped else value, *args, **kwargs)  # type: ignore[union-attr]

    def _note_bypass(self, ours: FunctionType, real: object) -> None:
        if ours.__qualname__ not in _MAY_BE_MISSED:
            self._trace.bypassing |= {real, getattr(real, "__code__", real)}

    def _inside(self, wrapper: Any) -> Any:
        self._unwrapped.add(inside := source.AttrSource(wrapper, "__wrapped__"))
        return inside

    def _lazy_module(self, original: Any, tx: Any, module: Any, *args: Any) -> None:
        if hasattr(module, "_initialize_hook"):  # Dynamo would make its weights
            self._trace.give_up("it calls a lazy module that has no weights yet")
        original(tx, module, *args)

    def _variable(self, original: Callable[..., object], maker: Any, value: Any) -> object:
        kind = type(value)
        if issubclass(kind, AbstractTensor):
            value = self._trace.twins.of(value)
        elif kind is FunctionType and FORMULA in vars(value):
            return variables.TorchInGraphFunctionVariable(value, source=maker.source)
        elif kind is FunctionType and (real := original_of(value)) is not value:
            self._answers[real] = value
            self._note_bypass(value, real)
            return builder.VariableBuilder(maker.tx, self._inside(maker.source))(real)
        elif inspect.getattr_static(value, _STAND_IN, None) is not None:
            self._trace.bypasses_us = True
            inside = source.AttrSource(maker.source, _STAND_IN)
            return builder.VariableBuilder(maker.tx, inside)(getattr(value, _STAND_IN))
        elif issubclass(kind, type) and kind.__module__.startswith("shapespec.run.driver."):
            self._trace.give_up("it uses a module that is stubbed")
        return original(maker, value)

    def _function(self, original: Any, owner: Any, /, fn: Any, *args: Any, **kwargs: Any) -> None:
        if (real := original_of(fn)) is not fn and kwargs.get("source") is not None:
            kwargs["source"] = self._inside(kwargs["source"])
        if getattr(fn, "__qualname__", None) in _OUR_HOOKS:
            real = stand_ins.ignore
        if real is not fn:
            self._note_bypass(fn, real)
        original(owner, real, *args, **kwargs)

    def _torch_call(self, original: Any, owner: Any, tx: Any, args: Any, kwargs: Any) -> object:
        """A question about the GPU gets the answer that the job gets."""
        answer = self._answers.get(owner.value)
        if answer is not None and owner.value in _folded() and not kwargs:
            given = [each.as_python_constant() for each in args]
            result = self._as_patched(answer, *given)
            if variables.ConstantVariable.is_literal(result):
                return variables.ConstantVariable.create(result)
            return variables.UserDefinedObjectVariable(result)
        return original(owner, tx, args, kwargs)

    def _properties(self, original: Callable[..., Any], fake: torch.Tensor) -> object:
        properties = original(fake)
        if properties["device"].type == "cpu":
            properties["device"] = self._trace.twins.device_of(fake)
        return properties

    def _fake(self, original: Any, mode: Any, tensor: torch.Tensor, **options: Any) -> object:
        if isinstance(tensor, AbstractTensor):  # inside a wrapper, or a constant
            tensor = self._trace.twins.of(tensor)
        with Patches() as undo:
            if DEVICE in vars(tensor):  # or it would read the value of a scalar on the CPU
                undo.set(mode.fake_tensor_converter, "export", True)
            fake = original(mode, tensor, **options)
        vars(fake).setdefault(DEVICE, vars(tensor).get(DEVICE, tensor.device))
        return fake

    def _run_node(self, original: Any, tracer: Any, node: Any, *given: Any) -> object:
        args, kwargs, module = given
        if node.op not in ("call_function", "call_method"):
            return original(tracer, node, *given)
        self._trace.note_call(node.target)

        def call(args: Any, kwargs: Any) -> object:
            return original(tracer, node, args, kwargs, module)

        return self._trace.twins.run(call, node.target, args, kwargs)

    def _create_guard(self, original: Callable[..., object], guard: Any, maker: object) -> object:
        """One on the insides of a function that we have wrapped has nothing to look at."""
        try:
            return original(guard, maker)
        except (AttributeError, TypeError, IndexError, KeyError):
            if not re.search(r"\.__(wrapped|defaults|kwdefaults|closure)__", guard.name):
                raise
            return None

    def _guard_tensor(self, original: Any, manager: Any, tensor: Any, *more: Any) -> None:
        if private.inner_tensors(tensor) or tensor.layout is not torch.strided:
            original(manager, tensor, *more)
            return
        self._guards.append(guard := TensorGuard(tensor, *more[:3]))
        stack = [None] * (len(more) > 6)  # since torch 2.10 or so, a guard has one
        manager.add_lambda_guard(guard, [f"<tensor guard {len(self._guards) - 1}>"], *stack)


@cache
def _folded() -> set[object]:
    """The functions whose results Dynamo takes for constants."""
    return set(map(original_of, variables.torch.constant_fold_functions))


def _set_function_modes(modes: list[Any]) -> None:
    while _C._len_torch_function_stack():
        private.pop_function_mode()
    for mode in modes:
        private.push_function_mode(mode)


def has_only_eager_calls(module: GraphModule) -> bool:
    """Whether the engine can run it: no operator takes a graph, or stands for a collective."""
    for node in module.graph.nodes:
        home = f"{getattr(node.target, 'namespace', '')} {getattr(node.target, '__module__', '')}"
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return False
        if re.search(r"c10d|torch\.distributed|streams|^shapespec |_functorch", home):
            return False
    return True


def symbols_of(module: GraphModule) -> dict[int, object]:
    """The inputs that are dynamic sizes, by their positions."""
    values = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    return {n: x.node.expr for n, x in enumerate(values) if isinstance(x, torch.SymInt)}


def input_reader(module: GraphModule) -> Callable[[dict[str, Any], int], Any]:
    """It finds an input of the graph in a function's locals and globals, named `L` and `G`."""
    sources = (node._dynamo_source for node in module.graph.find_nodes(op="placeholder"))
    names = [each.name if each else "None" for each in sources]
    texts = [name() if callable(name) else name for name in names]
    code = cache(lambda position: compile(texts[position], "<input>", "eval"))
    return lambda scope, position: eval(code(position), guards._get_closure_vars() | scope)


def evaluator(values: dict[Any, int]) -> Callable[[Any], int]:
    """It raises a `TypeError` for a size that these symbols don't decide."""
    solve = cache(lambda expression: int(expression.subs(values)))
    return lambda size: size if type(size) is int else solve(size.node.expr)


def static_key(module: GraphModule, *more: object) -> str | None:
    """The same for graphs that AOTAutograd treats alike. None if one has symbols to guard on."""
    facts = [*more, *private.modes()[:5]]
    for each in (x for x in module.modules() if isinstance(x, GraphModule)):
        facts.append(each.code)
        for node in each.graph.nodes:
            value = node.meta.get("example_value")
            if has_free_symbols(list(tensors_in(value))) or isinstance(value, _SYMBOLS):
                return None
            if node.op == "placeholder" and isinstance(value, torch.Tensor):
                facts += type(value), value.shape, value.stride(), value.dtype, value.requires_grad
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class Halves(NamedTuple):
    forward: Graph
    backward: Graph | None
    saves: bool = False
    saves_trained: bool = False
    donates: bool = False
    saved_inputs: tuple[int, ...] = ()  # by position, of those that it neither trains nor writes to


def partitioned(module: GraphModule, inputs: list[Any], *, for_inductor: bool) -> Halves:
    """The graphs that AOTAutograd would hand to the backend."""
    from torch._functorch import aot_autograd, config, partitioners
    from torch._functorch._aot_autograd.utils import make_boxed_func

    graphs: list[Graph] = []
    metadata: list[Any] = []

    def partition(*args: Any, **kwargs: Any) -> object:
        halves = partitioners.min_cut_rematerialization_partition(*args, **kwargs)
        graphs.extend(half.graph for half in halves)
        return halves

    def keep(half: GraphModule, _: object) -> object:
        graphs[:1] = [half.graph]
        metadata.append(TracingContext.get().fw_metadata)
        return make_boxed_func(half)

    def ignore(half: GraphModule, _: object) -> object:
        return make_boxed_func(half)

    decompositions = None
    if for_inductor:
        from torch._inductor.decomposition import select_decomp_table

        decompositions = select_decomp_table()
    with config.patch(enable_autograd_cache=False), _use_lazy_graph_module(True):
        trace: Any = aot_autograd.aot_module_simplified
        trace(module, inputs, keep, ignore, partition, decompositions, True, keep)
    if len(graphs) == 1:
        return Halves(graphs[0], None)
    forward, backward = graphs
    taken = {node.name: node.meta.get("val") for node in backward.find_nodes(op="placeholder")}
    saved = {x for x in taken if isinstance(taken[x], torch.Tensor) and "tangents" not in x}
    given, infos = forward.find_nodes(op="placeholder"), metadata[0].input_info
    # A weight is often saved as its transpose.
    views = [[x for x in node.users if getattr(x.target, "is_view", False)] for node in given]
    kept = [n for n, node in enumerate(given) if any(x.name in saved for x in (node, *views[n]))]
    kept = kept if len(given) == len(infos) == len(inputs) else []
    trained = [n for n in kept if infos[n].requires_grad]
    data = tuple(n for n in kept if n not in trained and not infos[n].mutates_data)
    donates = bool(metadata[0].bw_donated_idxs)
    return Halves(forward, backward, bool(saved), bool(trained), donates, data)
