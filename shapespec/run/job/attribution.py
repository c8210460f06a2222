"""Errors that are not the user's: a rank left out, a missing GPU or a gap of ours caused them."""

from __future__ import annotations

import ast
import dis
import os
import pickle
import re
import sys
import traceback
from itertools import takewhile

from shapespec.core.errors import ShapeSpecError
from shapespec.integrations import catalog
from shapespec.report.locations import PACKAGE_ROOT, is_user_file, user_frames_of
from shapespec.run.job import loops
from shapespec.run.kernel.session import Diagnosis, Session, diagnosis_of

_ENGINES = tuple(
    f"shapespec.{package}"
    for package in (
        "run.torch",
        "run.jax",
        "run.kernel.patches",
        "run.loaders.torch",
        "run.isolation",
        "run.values",
        "run.driver.stubs",
        "shapes",
        "analyses",
        "integrations",
    )
)
_ENGINE_FOLDERS = tuple(PACKAGE_ROOT + os.path.join(*name.split(".")[1:]) for name in _ENGINES)
_OUR_SLIPS = (AttributeError, KeyError, NameError, AssertionError)
_ABOUT_VALUES = (
    ArithmeticError,
    LookupError,
    ValueError,
    AssertionError,
    TypeError,
    pickle.UnpicklingError,
)
_MORE_GPUS = re.compile(r"machine only has|(need|require|at least).* (\d+|two) GPUs", re.IGNORECASE)
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_PROCID")


def outside_cause(session: Session, error: BaseException) -> Diagnosis | None:
    what = f"{type(error).__name__}: {error}"
    if session.guessed_sizes and isinstance(error, RuntimeError):
        return Diagnosis("unknown-value", f"{what}, after integers from a rank that was not heard")
    if isinstance(error, ShapeSpecError) or diagnosis_of(error) is not None:
        return None
    if _is_our_slip(error):
        return Diagnosis("unsupported", f"shapespec could not follow this line ({what})")
    is_check = session.guessed_at == session.budget.position and is_raise(error)
    if is_check or (session.first_guess is not None and isinstance(error, _ABOUT_VALUES)):
        return Diagnosis("unknown-value", f"{what}, which may come from a rank that was not run")
    if session.world_size == 1 and _wants_more_gpus(error):
        return Diagnosis("unsupported", what, help="a dry run has one GPU; --ranks N gives it N")
    return _missing_environment(error)


def _wants_more_gpus(error: BaseException) -> bool:
    frames = user_frames_of(error)
    read = loops.read_on(*frames[-1]) if frames and isinstance(error, AssertionError) else []
    counts = any(loops.called(node) == "device_count" for part in read for node in ast.walk(part))
    return counts or bool(_MORE_GPUS.search(str(error)))


def _is_our_slip(error: BaseException) -> bool:
    if any(
        f"{engine}." in str(error) for engine in _ENGINES
    ):  # a library refuses one of our classes
        return True
    if not isinstance(error, _OUR_SLIPS):
        return False
    owner = type(getattr(error, "obj", None))  # one of our substitutes, such as a stream
    if owner.__module__.startswith(_ENGINES) and owner.__name__.startswith("_"):
        return True
    if any(base.__module__.startswith("shapespec.integrations._") for base in owner.__mro__):
        return True  # a class that we supply lacks some of the library's attributes
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    files = [code.co_filename for code in codes if code.co_name != "__getattr__"]
    return len(files) > 1 and files[-1].startswith(_ENGINE_FOLDERS)


def reworded(error: BaseException) -> BaseException | None:
    """The error that this one was raised in place of, as with "please install".

    Not every error that was being handled is one: a whole job may run in the handler of an import.
    """
    handled = error.__context__
    if error.__cause__ or not (handled and handled.__traceback__ and error.__traceback__):
        return error.__cause__
    *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
    is_named = isinstance(handled, ImportError) and str(handled.name) in str(error)
    is_chosen = raiser is handled.__traceback__.tb_frame and is_raise(error)
    return handled if is_named or is_chosen else None


def chain_of(error: BaseException | None) -> list[BaseException]:
    links: list[BaseException] = []
    while error is not None and not any(error is link for link in links):
        links.append(error)
        error = error.__cause__ or error.__context__
    return links


def causes_of(error: BaseException) -> list[BaseException]:
    """Like `chain_of`, up to an error that only happened to come inside another's handler."""
    links = chain_of(error)
    is_reworded = (e.__cause__ or isinstance(e, SystemExit) or is_raise(e) for e in links)
    return links[: 1 + len(list(takewhile(bool, is_reworded)))]


def is_raise(error: BaseException) -> bool:
    """Whether an `assert` or a `raise` made the error, and not an operation that went wrong."""
    step = error.__traceback__
    while step is not None and step.tb_next is not None:
        step = step.tb_next
    return bool(step and dis.opname[step.tb_frame.f_code.co_code[step.tb_lasti]] == "RAISE_VARARGS")


def _missing_environment(error: BaseException) -> Diagnosis | None:
    """The job's own machine and launcher provide these."""
    missing = error if isinstance(error, ImportError) else reworded(error)
    if isinstance(missing, ImportError):
        words = re.findall(r"\w+", f"{missing.name} {missing}".lower().replace("-", "_"))
        for name in catalog.NEED_A_GPU.intersection(catalog.ALSO_CALLED.get(w, w) for w in words):
            help = f"pass --stub {name}"
            return Diagnosis("unsupported", f"{name} can't be imported here", help=help)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):  # up to the code that it may only have wrapped
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in catalog.NEED_A_GPU and not is_user_file(frame.f_code.co_filename):
            message = f"{package} needs a real GPU ({type(error).__name__}: {error})"
            return Diagnosis("unsupported", message, help=f"pass --stub {package}")
        if package not in ("torch", "shapespec", *sys.stdlib_module_names):
            break
    key = next(iter(error.args), None) if isinstance(error, KeyError) else None
    if key in _LAUNCHER_VARIABLES and key not in os.environ:
        help = "pass --ranks N for torchrun's variables; set any other yourself"
        return Diagnosis("unsupported", f"the script expects its launcher to set {key}", help=help)
    return None
