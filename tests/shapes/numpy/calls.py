"""For each rule in the table, a way to draw calls of it. Names are those in the docs."""

import operator

import numpy as np

from tests.shapes.numpy.oracle import Call

CASES = {}


class Function:
    """Looks a function up as user code does, which is where eval_shape steps in."""

    def __init__(self, name):
        self.name = name
        owner, _, last = name.rpartition(".")
        if owner in ("ndarray", "ufunc"):
            source = f"lambda self, *a, **k: self.{last}(*a, **k)"
        elif owner.startswith("random."):
            source = f"lambda *a, **k: np.{owner}(np.random.PCG64(0)).{last}(*a, **k)"
        else:
            source = f"lambda *a, **k: np.{name}(*a, **k)"
        self.call = eval(compile(source, __file__, "eval"), {"np": np, "__name__": __name__})

    def __call__(self, *args, **kwargs):
        return self.call(*args, **kwargs)

    def __repr__(self):
        return self.name


def given(*args, **kwargs):
    return args, kwargs


def _is_in_this_numpy(name):
    if name in ("matvec", "vecmat"):  # since 2.2
        return hasattr(np, name)
    return name != "ndarray.ptp"  # until 2.3 it is there, but only to raise an error


def case(names, through=None):
    """Register `draw_arguments(d, name)` for each of the names."""

    def register(draw_arguments):
        for name in filter(_is_in_this_numpy, names.split()):
            func = through or Function(name)

            def draw(d, name=name, func=func):
                return Call(func, *draw_arguments(d, name))

            CASES.setdefault(name, []).append(draw)
        return draw_arguments

    return register


def simple(names, draw_arguments, **array):
    """For a function of one array and options: `draw_arguments(d, a)` gives all arguments."""
    case(names)(lambda d, _: draw_arguments(d, d.array(**array)))


def assigned(array, index, value):
    array[index] = value
    return array


def in_place(array, other, apply):
    return apply(array, other)


BINARY = "add sub mul truediv floordiv mod and_ or_ xor lshift rshift lt le gt ge eq ne matmul"
OPERATORS = [getattr(operator, name) for name in BINARY.split()]
IN_PLACE = [operator.iadd, operator.imul, operator.itruediv, operator.ior, operator.ifloordiv]

# A call with two faults may report the other one here, since NumPy checks in another order.
CHECKED_IN_ANOTHER_ORDER = ("fft.", "ndarray.__setitem__", "ptp", "tensordot", "linalg.tensordot")
