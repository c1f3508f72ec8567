"""Holding compiled primitives to NumPy on awkward values."""

import itertools

import numpy as np

from support import build
from workbench.ir.kernel import grid, input_buffers, map_kernel
from workbench.ir.scalar import apply
from workbench.ops import Tensor


def one_kernel(formula, *arrays):
    """A workspace whose node "all" gives every result of `formula`, so that a test compiles once; and its feed."""

    def function(**tensors):
        inputs = input_buffers(tensor.type for tensor in tensors.values())
        (i,) = grid(inputs[0].shape)
        graph = tensors["x0"].graph
        node = graph.add(map_kernel(inputs, [i], *formula(*(each[i] for each in inputs))), list(tensors), name="all")
        return tuple(Tensor(graph, name) for name in node.outputs)

    feed = {f"x{place}": array for place, array in enumerate(arrays)}
    return build(function, **{name: (array.dtype, ["n"]) for name, array in feed.items()}), feed


def assert_within_units(found, exact, units):
    """In the last place of `found`'s type."""
    rounded = exact.astype(found.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    assert (np.abs(found[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))).max() <= units


def awkward(dtype):
    if dtype is np.bool_:
        return np.array([False, True])
    if np.dtype(dtype).kind == "f":
        info = np.finfo(dtype)
        sizes = [0.0, 0.5, 1.0, 1.5, 2.5, 3.0, 7.25, 1e6, info.max, info.smallest_subnormal, np.inf]
        return np.array([*sizes, *(-size for size in sizes), np.nan], dtype)
    info = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 31, 64, 100, -1, -2, -7, info.min, info.max]
    return np.array([value % (1 << info.bits) for value in values], f"u{info.bits // 8}").view(dtype)


def truncated(a, b):
    quotients = [
        abs(int(x)) // abs(int(y)) * (1 if (x < 0) == (y < 0) else -1) if y else 0 for x, y in zip(a, b, strict=True)
    ]
    return np.array([q % (1 << 8 * a.itemsize) for q in quotients], f"u{a.itemsize}").view(a.dtype)


ORDER = {"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal, "min": np.minimum, "max": np.maximum}
BITS = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}
NUMBERS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs}
NUMBERS |= {"mod": np.mod, "rem": np.fmod, "floordiv": np.floor_divide}
FLOATS = {"div": np.divide, "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil, "round": np.rint}
SHIFTS = {"shl": np.left_shift, "shr": np.right_shift}


def check_exact_primitives(dtype, run):
    """`run(formula, a, b)` gives the list of results from each target."""
    a, b = (np.array(side, dtype) for side in zip(*itertools.product(awkward(dtype), repeat=2), strict=True))
    kind = a.dtype.kind
    ops = ORDER | {"b": BITS, "f": NUMBERS | FLOATS}.get(kind, NUMBERS | BITS | SHIFTS | {"div": truncated})
    arity = {op: getattr(function, "nin", 2) for op, function in ops.items()}
    targets = [np.bool_, np.float32, np.float64] + ([] if kind == "f" else [np.uint8, np.int16, np.int64])
    expected = {op: function(*(a, b)[: arity[op]]) for op, function in ops.items()}
    expected |= {np.dtype(target).name: a.astype(target) for target in targets}

    def formula(x, y):
        return [apply(op, *(x, y)[: arity[op]]) for op in ops] + [x.cast(np.dtype(target)) for target in targets]

    for results in run(formula, a, b):
        for (name, wanted), found in zip(expected.items(), results, strict=True):
            np.testing.assert_array_equal(found, wanted, err_msg=name, strict=True)
            if wanted.dtype.kind == "f" and name not in ("min", "max"):
                numbers = ~np.isnan(wanted)
                np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(wanted[numbers]), err_msg=name)
