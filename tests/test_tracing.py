"""Calling traced programs, `wb.jit`, and what is refused."""

import collections
import dataclasses
import functools
import math
import random
import sys
import threading
import types

import numpy as np
import pytest
from numpy import zeros
from tracing_support import assert_alike, assert_like_numpy, sample, trace

import workbench as wb
from support import MACHINE

jit = functools.partial(wb.jit, target="reference", machine=MACHINE)
Pair = collections.namedtuple("Pair", "low high")
SCALE, TABLE = 2.0, np.arange(5.0)


def shift(a, b):
    a[1:] = a[:-1] + b[1:]
    return a


def compiled(function, *args, **kwargs):
    ws = trace(function, *args, **kwargs)
    ws.optimize("cpu")
    return ws.compile("cpu", threads=1)


def test_results_keep_their_structure():
    def statistics(x):
        return {
            "sum": x.sum(),
            "x": x + 1,
            "range": Pair(x.min(), [x.max().item(), None]),
            "n": len(x),
            "c": np.ones(2),
        }

    ws = assert_like_numpy(statistics, sample(5), compiled=True)
    assert ws.graph.outputs[0] == "sum"


def test_results_are_separate_unless_they_are_one_array():
    def twice(x):
        y = x + 1
        return y, y, x + 1, x, x.copy()

    x = sample(3)
    first, same, equal, itself, copied = compiled(twice, x)(x)
    assert first is same and itself is x
    assert not np.shares_memory(first, equal) and not np.shares_memory(copied, x)


def test_nested_and_keyword_arguments():
    @dataclasses.dataclass
    class Layer:
        w: np.ndarray
        relu: bool

    def forward(layers, *extra, x, gain=1.0, **options):
        for layer in layers:
            x = np.maximum(x @ layer.w, 0) if layer.relu else x @ layer.w
        return gain * x + sum(extra) + options["bias"]["b"]

    args = ([Layer(sample(3, 4), True), Layer(sample(4, 2), False)], 1, sample(2))
    kwargs = {"x": sample(5, 3), "bias": {"b": sample(2)}}
    ws = trace(forward, *args, **kwargs)
    assert ws.graph.inputs == ("layers.0.w", "layers.1.w", "extra.1", "x", "options.bias.b")
    assert_alike(ws.compile("reference")(*args, **kwargs), forward(*args, **kwargs))


def test_arguments_may_have_the_names_of_our_own_parameters():
    def function(*, graph, self, feed):
        return graph - self * feed

    arrays = {name: sample(3, seed=seed) for seed, name in enumerate(("graph", "self", "feed"))}
    expected = function(**arrays)
    assert_alike(jit(function)(**arrays), expected)
    ws = trace(function, **arrays)
    assert_alike(ws.compile("reference")(**arrays), expected)
    plain = wb.Workspace(ws.graph, machine=MACHINE).compile("reference")
    for outputs in (plain(**arrays), plain(arrays), plain(feed=arrays)):
        assert_alike(outputs, {"result": expected})


def test_a_feed_verify_and_profile_leave_the_arrays_alone():
    feed = {"a": sample(9), "b": sample(9, seed=1)}
    before = feed["a"].copy()
    ws = trace(shift, *feed.values())
    ws.optimize("cpu")
    assert_alike(ws.compile()(feed), {"a_out": shift(before.copy(), feed["b"])})
    assert ws.verify(feed).ok
    ws.profile(feed, runs=1)
    assert_alike(feed["a"], before)


def test_the_calling_convention_is_saved(tmp_path):
    a, b = sample(9), sample(9, seed=1)
    expected = shift(a.copy(), b)
    trace(shift, a, b).save(tmp_path / "shift.wbench")
    assert wb.open(tmp_path / "shift.wbench").compile("reference")(a, b=b) is a
    assert_alike(a, expected)


def test_an_update_goes_straight_into_the_argument_only_when_that_is_safe():
    def swap(a, b):
        a[:], b[:] = b.copy(), a.copy()

    def then_read(a, b):
        old = a * 2
        a += b
        return old + a.sum()

    def increment(a, b):
        a += b

    for function in (shift, swap, then_read, increment):
        assert_like_numpy(function, sample(99), sample(99, seed=1), compiled=True)
    assert [update.argument for update in compiled(increment, sample(9), sample(9))._in_place] == ["a"]


def test_strided_and_read_only_arguments():
    program = compiled(shift, sample(4, 3), sample(4, 3))
    mine, theirs, b = sample(6, 8), sample(6, 8), np.broadcast_to(sample(3), (4, 3))
    program(mine[::2, ::-2].T, b)
    shift(theirs[::2, ::-2].T, b)
    assert_alike(mine, theirs)
    with pytest.raises(wb.WorkbenchError, match="'a', which is read-only"):
        program(b, sample(4, 3))


def test_overlapping_arguments_work_or_are_refused():
    x = sample(8)
    assert_alike(compiled(lambda a, b: a * b, x, x)(x, x), x * x)
    program, expected = compiled(shift, sample(4), sample(4)), x.copy()
    with pytest.raises(wb.WorkbenchError, match="'a', which overlaps 'b'"):
        program(x[:4], x[2:6])
    program(x[::2], x[1::2])
    shift(expected[::2], expected[1::2])
    assert_alike(x, expected)


def test_a_write_through_a_reshape_follows_the_arguments_strides():
    def clear(a):
        a.reshape(-1)[::2] = 0

    assert_like_numpy(clear, sample(3, 4))
    with pytest.raises(wb.WorkbenchError, match="must be C-contiguous"):
        compiled(clear, sample(3, 4))(sample(4, 3).T)
    with pytest.raises(wb.TraceError, match="may share memory"):
        trace(clear, sample(4, 3).T)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((sample(4), 2), r"shape \(3,\), but this call gives ndarray of float64 and shape \(4,\)"),
        ((sample(3, dtype=np.float32), 2), "gives ndarray of float32"),
        ((sample(3), 3), "'n' was traced as 2, but this call gives 3"),
        ((sample(3), 2.0), "gives 2.0"),
        ((sample(3),), "'n' is missing"),
        ((sample(3), 2, 1e-3), "'eps' was traced as 1e-05"),
        ((np.ma.array(sample(3)), 2), "MaskedArray"),
    ],
)
def test_a_program_refuses_other_arguments(args, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        trace(lambda x, n, eps=1e-5: x * n + eps, sample(3), 2).compile("reference")(*args)


def test_arrays_made_inside_the_function():
    def filled(x):
        out, seen, steps = np.empty((3, 4), x.dtype), zeros(4), np.arange(3)
        for row in steps[steps != 1]:
            out[row] = np.asarray(x)[row] * math.sqrt(steps.sum())
            seen += out[row]
        out[1] = np.array([1, 2, 3, 4])
        out[out > 1] = x[out > 1] ** 2
        return out, seen, isinstance(x, np.ndarray), np.isscalar(x.sum()), TABLE[x.argmax(0)]

    assert_like_numpy(filled, sample(3, 4, dtype=np.float32), compiled=True)
    assert np.zeros is zeros and type(np) is types.ModuleType


def test_compiled_libraries_get_real_arrays_during_a_trace():
    assert_like_numpy(lambda x: x + np.random.default_rng(0).random(3) + np.random.RandomState(0).rand(), sample(3))


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize("index", [-1, 6])
def test_unravelling_an_index_out_of_range_is_an_error(target, index):
    program = trace(lambda i: np.unravel_index(i, (2, 3)), np.zeros(2, int)).compile(target)
    with pytest.raises(wb.WorkbenchError, match="out of range"):
        program(np.array([0, index]))


def test_a_recurrence_over_rows_does_not_pass_over_the_array_for_each():
    def recurrence(x):
        h = np.zeros_like(x)
        for t in range(1, len(x)):
            h[t] = np.tanh(h[t - 1] + x[t])
        return h

    x = sample(100, 50)
    assert assert_like_numpy(recurrence, x).cost().bytes < 30 * x.nbytes


def test_other_ways_to_write():
    def write(a):
        made = np.ndarray(a.shape, a.dtype)
        made[:] = a
        a.T.flat[::5] = 0
        a[np.where(a > 1)] *= 2
        np.putmask(made, a < 0, [1, 2])
        np.fill_diagonal(made.view(), a[0, 1])
        np.put_along_axis(a, a.argmax(1, keepdims=True), 7, 1)
        np.copyto(a, made, where=made > 1)
        a[[0, 1]] = a[[1, 0]]
        a[1], a[2] = a[2], a[1]
        made.sort(0)
        return made

    assert_like_numpy(write, sample(3, 4), compiled=True)


def test_uniform_arrays_are_not_stored():
    def border(x):
        out = np.zeros((300, 300))
        out[1:-1] = x + np.arange(300)
        return out

    assert not assert_like_numpy(border, sample(298, 1)).graph.constants


def test_other_threads_get_real_arrays_during_a_trace():
    made = []

    def function(x):
        thread = threading.Thread(target=lambda: made.append(type(np.zeros(2))))
        thread.start()
        thread.join()
        return x + 1

    trace(function, sample(2))
    assert made == [np.ndarray]


def test_an_empty_selection_has_no_maximum():
    with pytest.raises(wb.WorkbenchError, match="out of range"):
        compiled(lambda x: x[x > 9].max(), sample(4))(sample(4))


def test_jit_traces_again_only_for_what_changes_the_program():
    function = jit(lambda x, rate, n=1: x * (1 - rate) ** 2 + n)
    x = sample(3, dtype=np.float32)
    calls = [(x, 0.5), (x + 1, 0.25), (x[:2], 0.5), (x, 0.5, 2), (x.astype(float), 0.5), (x, np.float64(0.1)), (x, 0.1)]
    counts = []
    for args in calls:
        assert_alike(function(*args), function.__wrapped__(*args))
        counts.append(function.traces)
    assert counts == [1, 1, 2, 3, 4, 5, 5]


def test_a_float_is_fixed_once_python_needs_its_value():
    function = jit(lambda x, gain, rate: x * gain * math.sqrt(rate) if rate > 0 else x * gain)
    for gain, rate in [(1.0, 4.0), (2.0, 4.0), (2.0, -1.0)]:
        assert_alike(function(sample(3), gain, rate), function.__wrapped__(sample(3), gain, rate))
    assert function.traces == 2


def scaled(x):
    return x * SCALE + TABLE[1:4]


def test_jit_never_goes_stale(monkeypatch):
    class Model:
        power = 1

        def __init__(self):
            self.w = sample(3)

        def apply(self, x):
            return x**self.power * self.w

    module = types.ModuleType("settings")
    module.level = 1
    model, config, captured, offset, this = Model(), {"sizes": [1]}, sample(3), 0, sys.modules[__name__]
    monkeypatch.setattr(this, "TABLE", TABLE.copy())

    def plain(x):
        return model.apply(scaled(x)) + captured.sum() + config["sizes"][-1] + offset + module.level

    def rebind():
        nonlocal offset
        offset = 5

    function = jit(plain)
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr(this, "SCALE", 3.0),
        lambda: TABLE.put(2, 9),
        lambda: captured.fill(1),
        lambda: config["sizes"].append(7),
        lambda: setattr(model, "w", sample(3, seed=1)),
        lambda: model.w.put(0, 4),
        lambda: setattr(Model, "power", 2),
        lambda: setattr(model, "power", 3),
        lambda: setattr(module, "level", 2),
        lambda: monkeypatch.setattr(this, "scaled", lambda x: -x),
        rebind,
    ]
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            assert_alike(function(sample(3)), plain(sample(3)))
        assert function.traces == count


def test_a_table_cached_during_a_trace_stays_usable():
    @functools.cache
    def window(n):
        return np.hanning(n) + 1

    def function(x):
        return x * window(len(x))[::-1].copy() + window(len(x)).sum()

    x, weights = sample(5), np.hanning(5) + 1
    for run in (jit(function), function, jit(function)):
        assert_alike(run(x), x * weights + weights.sum())


def test_arithmetic_on_python_floats_stays_pythons():
    def function(x, a):
        return x * ((a > 0) * 2.5), (a > 0) + (a > 1), (a > 0) & True, -a // 2, divmod(a, 2), x * np.sqrt(a)

    assert assert_like_numpy(function, sample(3, dtype=np.float32), 3.0).graph.inputs == ("x", "a")


def test_jit_on_methods_and_within_jit():
    @jit
    def double(x):
        return 2 * x

    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @jit
        def __call__(self, x):
            return double(x) * self.factor

    x, first = sample(3), Scaler(2)
    assert_alike([first(x), Scaler(3)(x)], [4 * x, 6 * x])
    first.factor = 5
    assert_alike(first(x), 10 * x)
    assert double.traces == 0


def test_a_function_that_counts_its_calls_is_traced_for_each():
    calls = 0

    @jit
    def counting(x):
        nonlocal calls
        calls += 1
        return x * calls

    with pytest.warns(RuntimeWarning, match="compiled anew"):
        assert [counting(np.ones(1))[0] for _ in range(8)] == list(range(1, 9))


def test_an_argument_that_is_also_captured_cannot_be_written_to():
    state = np.ones(3)

    @jit
    def add(x):
        x += state
        x += state

    add(np.ones(3))
    with pytest.raises(wb.WorkbenchError, match="overlaps 'the captured state'"):
        add(state)


def write_to_global(x):
    TABLE[:3] = x


def swallow(x):
    try:
        return x * float(x[0])
    except Exception:
        return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "use np.where"),
        (lambda x: math.exp(x[0]), "NumPy's functions rather than math's"),
        (lambda x: np.ones(x.argmax()), "np.ones needs values"),
        (lambda x: np.linalg.eigvalsh(np.outer(x, x)), "np.eigvalsh cannot be traced: call it outside"),
        (lambda x: np.nonzero(x)[0] + 1, "depends on the data"),
        (lambda x: x[np.where(x > 0)[0][0]].sum(), "for the first use np.argmax"),
        (lambda x: x[np.flatnonzero(x)[0]].sum(), "for the first use np.argmax"),
        (lambda x: [x[k].sum() for k in np.flatnonzero(x)], "depends on the data"),
        (lambda x: x[None][:, np.nonzero(x)].sum(1), "depends on the data"),
        (lambda x: np.diag(x)[np.nonzero(np.diag(x))[::-1]].sum(), "depends on the data"),
        (lambda x: np.fromiter([x[0], x[1]], float), "np.fromiter needs values"),
        (lambda x: x * len(np.r_["0,2", x, x]), "known only at run time"),
        (lambda x: np.histogram(x, "auto", (-1, 1)), "a number of bins"),
        (lambda x: x.take(0, mode="wrapped"), "mode must be .* not 'wrapped'"),
        (lambda x: np.searchsorted(x, 0, "up"), "side must be .* not 'up'"),
        (lambda x: x + np.random.RandomState().rand(3), "random numbers"),
        (lambda x: x + np.random.Generator(np.random.PCG64()).random(3), "random numbers"),
        (lambda x: np.sort(x[x > 0]), "length of a.mask. depends on the data"),
        (lambda x: x[x > 0] + x[x < 0], "another mask"),
        (lambda x: x * 1j, "real and imaginary parts"),
        (lambda x: x + np.ones(4), "broadcast"),
        (lambda x: x[3], "index 3 is out of bounds"),
        (lambda x: x.tolist(), "known only at run time"),
        (lambda x: np.pad(x, 1, "mean"), "mode 'mean'"),
        (lambda x: np.sum(x, typo=1), "typo"),
        (lambda x: x + np.random.default_rng().random(3), "random numbers"),
    ],
)
def test_errors_point_at_the_users_line(function, message):
    with pytest.raises(wb.TraceError, match=message) as caught:
        trace(function, sample(3))
    first, quoted = str(caught.value).split("\n    ")
    assert first.startswith(f"test_tracing.py:{function.__code__.co_firstlineno}, in <lambda>: ")
    assert quoted.startswith("(lambda x: ")


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (write_to_global, sample(3), "in write_to_global: .* pass the array as an argument"),
        (swallow, sample(3), "in swallow: making a Python float"),
        (lambda x: x + np.random.rand(3), sample(3), "random numbers from np.random"),
        (lambda x: x + random.random(), sample(3), "random numbers from random"),
        (lambda p: p.update(w=p["w"] + 1), {"w": sample(3)}, "changes what 'p' holds"),
        (lambda x: x[x > 0], sample(3), "np.where"),
        (lambda x: None, sample(3), "neither returns an array nor writes"),
        (lambda x: {x.sum}, sample(3), "returns arrays and numbers"),
        (lambda x: x, np.array(["a"]), "the argument 'x': arrays of <U1"),
        (lambda x: x, np.ones(2, ">f4"), r"byte order; convert them with \.astype\(np\.float32\)"),
        (lambda x: x * x, np.ma.array([1.0]), "pass a plain array"),
    ],
)
def test_what_a_program_could_not_repeat_is_refused(function, argument, message):
    with pytest.raises(wb.TraceError, match=message):
        trace(function, argument)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at the definition")
def test_annotations_may_name_what_was_never_imported():
    def doubled(x: Vector) -> Vector:  # noqa: F821
        def element(i: Position):  # noqa: F821
            return 2 * x[i]

        return wb.map(element, len(x))

    assert wb.jit(doubled, target="reference")(np.ones(2)).tolist() == [2, 2]


def test_constructors_are_still_traced_once_the_interpreter_has_specialised_a_loop():
    def shifted(x):
        for _ in range(20):
            fresh = np.zeros(4)
            fresh[1:] = x[:-1]
            x = fresh + 1
        return x

    x = np.arange(4.0)
    np.testing.assert_array_equal(trace(shifted, x).compile("reference")(x), [1, 2, 3, 4])
