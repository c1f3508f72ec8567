"""The array programs as a JAX user would write them. The stencils give new arrays, as JAX's cannot be written to."""

from collections.abc import Callable

import jax

from benchmarks.program_peers import JAX


def _jacobi(old: jax.Array, new: jax.Array) -> jax.Array:
    total = old[1:-1, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:] + old[2:, 1:-1] + old[:-2, 1:-1]
    return new.at[1:-1, 1:-1].set(0.2 * total)


def _heat(old: jax.Array, new: jax.Array) -> jax.Array:
    centre = old[1:-1, 1:-1, 1:-1]
    return new.at[1:-1, 1:-1, 1:-1].set(
        0.125 * (old[2:, 1:-1, 1:-1] - 2.0 * centre + old[:-2, 1:-1, 1:-1])
        + 0.125 * (old[1:-1, 2:, 1:-1] - 2.0 * centre + old[1:-1, :-2, 1:-1])
        + 0.125 * (old[1:-1, 1:-1, 2:] - 2.0 * centre + old[1:-1, 1:-1, :-2])
        + centre
    )


def _alternating(sweep: Callable[..., jax.Array], pairs: int) -> Callable[..., jax.Array]:
    def pair(_: int, arrays: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        b = sweep(*arrays)
        return sweep(b, arrays[0]), b

    return lambda a, b: jax.lax.fori_loop(0, pairs, pair, (a, b))[0]


def _diffusion(u: jax.Array, out: jax.Array, coeff: jax.Array) -> jax.Array:
    lap = 4.0 * u[1:-1, 1:-1] - (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    dx = lap[1:, 1:-1] - lap[:-1, 1:-1]
    flux_x = jax.numpy.where(dx * (u[2:-1, 2:-2] - u[1:-2, 2:-2]) > 0.0, 0.0, dx)
    dy = lap[1:-1, 1:] - lap[1:-1, :-1]
    flux_y = jax.numpy.where(dy * (u[2:-2, 2:-1] - u[2:-2, 1:-2]) > 0.0, 0.0, dy)
    return u[2:-2, 2:-2] - coeff * (flux_x[1:] - flux_x[:-1] + flux_y[:, 1:] - flux_y[:, :-1])


_STENCILS = {
    "jacobi2d": _alternating(_jacobi, 50),
    "heat3d": _alternating(_heat, 25),
    "horizontal_diffusion": _diffusion,
}

# Each waits for its result.
JAX_PROGRAMS = JAX | {
    name: lambda *arrays, compiled=jax.jit(function): compiled(*arrays).block_until_ready()  # noqa: B008
    for name, function in _STENCILS.items()
}
