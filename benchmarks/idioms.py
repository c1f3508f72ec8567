"""Everyday NumPy at odd sizes, against NumPy itself: `python -m benchmarks.idioms [NAME...]`.

It looks for cliffs that the tuned programs would not show. Runtimes take turns as in `benchmarks.race`.
"""

import argparse
import statistics
from functools import partial

import numpy as np

import workbench as wb
from benchmarks.measuring import ALLOWED_ERROR, relative_error, table_row, take_turns

_rng = np.random.default_rng(0)


def floats(*shape: int, dtype: type = np.float32) -> np.ndarray:
    return _rng.random(shape, dtype)


def doubles(*shape: int) -> np.ndarray:
    return floats(*shape, dtype=np.float64)


def logistic_regression(x, y, w):
    for _ in range(5):
        w = w - 0.1 * (x.T @ (1 / (1 + np.exp(-(x @ w))) - y)) / len(y)
    return w


def k_means(x, centres):
    nearest = ((x * x).sum(1)[:, None] - 2 * x @ centres.T + (centres * centres).sum(1)).argmin(1)
    members = (nearest[:, None] == np.arange(len(centres))).astype(x.dtype)
    return members.T @ x / (members.sum(0)[:, None] + 1)


def mandelbrot(real, imaginary):
    x, y, steps = np.zeros_like(real), np.zeros_like(real), np.zeros(real.shape, np.int32)
    for _ in range(30):
        bounded = x * x + y * y < 4
        x, y = np.where(bounded, x * x - y * y + real, x), np.where(bounded, 2 * x * y + imaginary, y)
        steps += bounded
    return steps


def haversine(a, b, c, d):
    return 2 * np.arcsin(np.sqrt(np.sin((c - a) / 2) ** 2 + np.cos(a) * np.cos(c) * np.sin((d - b) / 2) ** 2))


def shortest_paths(distances):
    for via in range(60):
        distances = np.minimum(distances, distances[:, via, None] + distances[via])
    return distances


def scatter(values, places):
    result = np.zeros_like(values)
    result[places] = values
    return result


# name: (function, what makes its arguments)
IDIOMS = {
    "logistic_regression": (logistic_regression, lambda: (floats(200003, 101), floats(200003), floats(101))),
    "k_means": (k_means, lambda: (floats(100003, 33), floats(50, 33))),
    "mandelbrot": (mandelbrot, lambda: (doubles(701, 903), doubles(701, 903))),
    "haversine": (haversine, lambda: [floats(2000003) for _ in range(4)]),
    "shortest_paths": (shortest_paths, lambda: [floats(901, 901)]),
    "standardise": (lambda x: (x - x.mean(0)) / x.std(0), lambda: [floats(20001, 701)]),
    "transpose": (lambda x: np.ascontiguousarray(x.T) + 1, lambda: [floats(3001, 4003)]),
    "cumsum_along_rows": (lambda x: np.cumsum(x, 1), lambda: [floats(3001, 4003)]),
    "cumsum_down_columns": (lambda x: np.cumsum(x, 0), lambda: [floats(3001, 4003)]),
    "argmax_down_columns": (lambda x: x.argmax(0), lambda: [floats(3001, 4003)]),
    "bincount": (lambda i: np.bincount(i, minlength=1000), lambda: [_rng.integers(1000, size=5000003)]),
    "embedding_bag": (lambda t, i: t[i].sum(1), lambda: (floats(50000, 65), _rng.integers(50000, size=(20001, 17)))),
    "masked_sum": (lambda x: x[x > 0.5].sum(), lambda: [floats(5000003)]),
    "power": (lambda x: x**2.2, lambda: [floats(5000003)]),
    "small_products": (lambda a, b: a @ b, lambda: (doubles(100001, 3, 3), doubles(100001, 3, 3))),
    "large_product": (lambda a, b: a @ b, lambda: (doubles(1001, 1203), doubles(1203, 907))),
    "tall_product": (lambda a, b: a.T @ b, lambda: (floats(500003, 20), floats(500003, 30))),
    "convolve": (lambda x, taps: np.convolve(x, taps, "valid"), lambda: (floats(2000003), floats(51))),
    "pool": (lambda x: x.reshape(1001, 4, 751, 4).mean((1, 3)), lambda: [floats(4004, 3004)]),
    "kernel_density": (lambda a, b: np.exp(-((a[:, None] - b) ** 2)).sum(), lambda: (floats(3001), floats(4003))),
    "median": (lambda x: np.median(x, axis=1), lambda: [floats(3001, 501)]),
    "sort_rows": (lambda x: np.sort(x, axis=1), lambda: [floats(3001, 501)]),
    "long_cumsum": (lambda x: np.cumsum(x), lambda: [doubles(10000003)]),
    "long_argmax": (lambda x: x.argmax(), lambda: [floats(20000003)]),
    "scatter": (scatter, lambda: (floats(2000003), _rng.permutation(2000003))),
    "sort": (lambda x: np.sort(x), lambda: [floats(2000003)]),
}


def race(name: str) -> float:
    function, make = IDIOMS[name]
    arrays = make()
    ws = wb.trace(function, *arrays)
    ws.optimize("cpu")
    calls = {"NumPy": partial(function, *arrays), "workbench": partial(ws.compile("cpu"), *arrays)}
    expected, found = (np.float64(call()) for call in calls.values())
    if not (error := relative_error(found, expected)) < ALLOWED_ERROR:
        raise SystemExit(f"{name} differs from NumPy by {error:.1e}")
    theirs, ours = take_turns(calls, 2).values()
    print(table_row(name, f"{1e3 * theirs:.3g}", f"{1e3 * ours:.3g}", f"{theirs / ours:.2f}x"), flush=True)
    return theirs / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=IDIOMS, metavar="NAME", help=f"of {', '.join(IDIOMS)}")
    names = parser.parse_args().names or IDIOMS
    print(table_row("Idiom", "NumPy (ms)", "workbench", "Speed-up"), table_row(*["---"] * 4), sep="\n")
    print(f"\nGeometric mean: {statistics.geometric_mean(map(race, names)):.2f}x")


if __name__ == "__main__":
    main()
