"""Tiling across the sweeps of a stencil, so that a tile goes through several of them while it is in cache."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from workbench.analysis.cost import node_cost
from workbench.analysis.machine import LINE_BYTES
from workbench.analysis.sweep_tiles import Offsets, best_tiles, with_halo
from workbench.errors import NotApplicable
from workbench.ir import Axis, Buffer, Int, Kernel, Node, Scalar, Stage, Store
from workbench.ir.builder import merged_origins
from workbench.ir.integers import maximum, minimum
from workbench.ir.kernel import grid, loop_over, real_axes, stage, store
from workbench.ir.scalar import all_of, guarded, inside, loads, rewrite
from workbench.ir.simplify import simplify, substitute
from workbench.ir.types import concrete
from workbench.transforms.base import Draft, Transform
from workbench.transforms.surgery import opened, seal

MOST_SWEEPS = 24


@dataclass(frozen=True)
class Sweep:
    """A map over the whole grid, as a formula in `grid(shape)`. `reads` are of earlier sweeps, with offsets."""

    node: Node
    result: Buffer
    value: Scalar
    reads: dict[Scalar, Offsets]


@lru_cache(maxsize=1 << 10)
def _over_the_grid(kernel: Kernel, values: tuple[int, ...]) -> tuple[Store, dict[Scalar, Offsets | None]]:
    """A map's store in terms of `grid(shape)`, and the offsets of each read from that point, if they are fixed."""
    (result,) = opened(kernel, values).stages[0].stores
    point = grid(result.buffer.shape)
    places = {axis: place for axis, place in zip(result.dense_axes or (), point, strict=True) if axis}
    result = store(result.buffer, point, substitute(result.value, places))

    def offsets(load: Scalar) -> Offsets | None:
        gaps = (p.integer - place for p, place in zip(load.index, point, strict=False) if p.integer is not None)
        fixed = tuple(gap for gap in gaps if isinstance(gap, int))
        return fixed if len(fixed) == len(point) else None

    return result, {load: offsets(load) for load in loads(result.value)}


def _sweep(node: Node, values: list[str], earlier: Sequence[Sweep]) -> Sweep:
    kernel = node.kernel
    if not kernel.is_map or len(node.outputs) > 1 or kernel.stages[0].bound_axes or kernel.symbols or not kernel.axes:
        raise NotApplicable(f"{node.name} is not an elementwise map or a stencil of fixed size")
    values += [value for value in dict.fromkeys(node.inputs + node.outputs) if value not in values]
    result, accesses = _over_the_grid(kernel, tuple(values.index(value) for value in node.inputs + node.outputs))
    if earlier and result.buffer.shape != earlier[0].result.shape:
        raise NotApplicable(f"{node.name} sweeps a grid of another shape than {earlier[0].node.name}")
    reads, results = {}, {each.result for each in earlier}
    for load, offsets in accesses.items():
        if load.data in results:
            if offsets is None:
                raise NotApplicable(f"{node.name} reads an earlier sweep other than at fixed offsets")
            reads[load] = offsets
    return Sweep(node, result.buffer, result.value, reads)


def _sweeps(graph: Draft, first: Node, values: list[str]) -> Iterator[Sweep]:
    """From `first` on, each the next reader of those before, the oldest first. It raises where the chain ends."""
    chain = [_sweep(first, values, [])]
    while True:
        yield chain[-1]
        nodes = [each.node for each in chain]
        refusal = NotApplicable(f"no sweep follows straight after {nodes[-1].name}")
        for reader in (each for node in nodes for each in graph.readers(node.outputs[0]) if each not in nodes):
            others = [source for value in reader.inputs if (source := graph.producer(value)) and source not in nodes]
            if not any(graph.first_leading_to([first], source) for source in others):
                try:
                    chain.append(_sweep(reader, values, chain))
                    break
                except NotApplicable as reason:
                    refusal = reason
        else:
            raise refusal


def _halos(chain: Sequence[Sweep]) -> dict[Buffer, Offsets]:
    """How far beyond a tile each sweep must compute, along each dimension, for those after it."""
    halos = {each.result: (0,) * each.result.rank for each in chain}
    for each in reversed(chain):
        for load, offsets in each.reads.items():
            needed = (halo + abs(offset) for halo, offset in zip(halos[each.result], offsets, strict=True))
            halos[load.data] = tuple(map(max, halos[load.data], needed))
    return halos


@dataclass(frozen=True)
class TileSweeps(Transform):
    """Run several sweeps of a stencil on one tile at a time, recomputing a rim that narrows with each sweep.

    `node` is the first of the `sweeps`, and `tiles` has a length for each dimension of the grid. For a `wavefront`,
    each sweep gets a local of its own. The sweeps can then follow each other closely along the first dimension, so a
    tile may be as long as the grid there, and only a few slices of it are in cache at once.
    """

    node: str
    sweeps: int
    tiles: tuple[int, ...]
    wavefront: bool = False

    @classmethod
    def propose(cls, graph: Draft, node: Node) -> Iterable[Self]:
        if not node.kernel.is_map or node.kernel.symbols:
            return []
        cost = node_cost(graph, node, graph.setting)
        if graph.machine.keeps_in_cache(cost.bytes):
            return []
        chain: list[Sweep] = []
        with suppress(NotApplicable):
            chain.extend(itertools.islice(_sweeps(graph, node, []), MOST_SWEEPS))
        if len(chain) < 2:
            return []
        alike = sum(each.kernel.is_map and each.kernel.axes == node.kernel.axes for each in graph.nodes.values())
        best = best_tiles(cost, (list(_halos(chain[:count]).values()) for count in range(2, len(chain) + 1)), alike)
        return [cls(node.name, *best, wavefront=len(best[1]) > 1)] if best else []

    def chain(self, graph: Draft, values: list[str]) -> list[Sweep]:
        return list(itertools.islice(_sweeps(graph, graph.computed(self.node), values), self.sweeps))

    def check(self, graph: Draft) -> None:
        if not isinstance(self.sweeps, int) or not 2 <= self.sweeps <= 4 * MOST_SWEEPS:
            raise NotApplicable(f"the number of sweeps must be from 2 to {4 * MOST_SWEEPS}, not {self.sweeps!r}")
        shape = self.chain(graph, [])[0].result.shape
        if len(self.tiles) != len(shape) or not all(isinstance(tile, int) and tile >= 1 for tile in self.tiles):
            raise NotApplicable(f"the grid {list(shape)} needs {len(shape)} tile lengths of at least 1")
        if 0 in shape:
            raise NotApplicable(f"the grid {list(shape)} is empty")

    def describe(self, graph: Draft) -> str:
        return f"Run {self.sweeps} sweeps from {self.node} on tiles of {' x '.join(map(str, self.tiles))}"

    def rewrite(self, graph: Draft) -> None:
        values: list[str] = []
        chain = self.chain(graph, values)
        nodes = [each.node for each in chain]
        kept = [
            each.result
            for each in chain
            for value in each.node.outputs
            if each is chain[-1] or value in graph.outputs or not set(nodes).issuperset(graph.readers(value))
        ]
        tile = Tile(chain, self.tiles, self.wavefront)
        sealed = seal(real_axes(tile.numbers), list(tile.stages(kept)), kept)
        for node in nodes:
            graph.remove(node)
        graph.add(
            sealed.kernel,
            [values[number] for number in sealed.inputs],
            [values[number] for number in sealed.outputs],
            name=self.node,
            label=f"{self.sweeps} sweeps",
            origins=merged_origins(nodes),
        )


class Tile:
    """The stages of one tile. A last tile that would be short moves back, and writes some elements a second time."""

    def __init__(self, chain: Sequence[Sweep], lengths: Offsets, wavefront: bool) -> None:
        self.chain, self.shape, self.wavefront = chain, concrete(chain[0].result.shape, {}), wavefront
        self.lengths = tuple(map(min, lengths, self.shape))
        sides = list(zip(self.lengths, self.shape, strict=True))
        self.halos = _halos(chain)
        self.rim = tuple(map(max, zip(*self.halos.values(), strict=True)))
        self.numbers = [loop_over(f"tile{d}", -(-extent // length)) for d, (length, extent) in enumerate(sides)]
        self.starts = [
            minimum(n * length, extent - length) for n, (length, extent) in zip(self.numbers, sides, strict=True)
        ]
        self.locals: dict[Buffer, Buffer] = {}

    def span(self, dimension: int, halo: int) -> tuple[Int, int]:
        """Where a sweep starts, and how far it goes. It moves to lie within the grid, unless it must keep in step."""
        start, length, extent = self.starts[dimension], self.lengths[dimension], self.shape[dimension]
        if self.wavefront and dimension == 0 and length < extent:
            return start - halo, length + 2 * halo
        length = with_halo(length, halo, extent)
        return minimum(maximum(start - halo, 0), extent - length) if halo else start, length

    def box(self, halo: Offsets) -> tuple[tuple[Int, ...], Offsets]:
        corner, lengths = zip(*itertools.starmap(self.span, enumerate(halo)), strict=True)
        return corner, lengths

    def points(self, halo: Offsets) -> tuple[list[Int], list[Int], list[Int]]:
        """A stage's axes, with where they stand in the grid and in a local."""
        (corner, lengths), (origin, _) = self.box(halo), self.box(self.rim)
        axes = grid(lengths, "x")
        in_grid = [start + axis for start, axis in zip(corner, axes, strict=True)]
        return axes, in_grid, [place - start for place, start in zip(in_grid, origin, strict=True)]

    def local_for(self, place: int) -> Buffer:
        """One that no later sweep reads, and this one only where it writes; so two usually serve for all."""
        sweep = self.chain[place]
        needed = {self.locals[load.data] for load, offsets in sweep.reads.items() if any(offsets)}
        needed |= {
            self.locals[n.data] for later in self.chain[place + 1 :] for n in later.reads if n.data in self.locals
        }
        made = list(dict.fromkeys(self.locals.values()))
        *rows, length = self.box(self.rim)[1]
        padded = length + -length % (LINE_BYTES // sweep.result.dtype.itemsize)  # so that all rows are aligned alike
        new = Buffer(f"grid{len(made)}", sweep.result.dtype, (*rows, padded))
        free = (local for local in made if local not in needed and local.dtype == new.dtype)
        return new if self.wavefront else next(free, new)

    def value(self, sweep: Sweep, in_grid: list[Int], in_local: list[Int]) -> Scalar:
        """Points of the rim that lie outside the grid read no input, and nothing reads what they compute."""
        # Each read of an earlier sweep is marked, so that its offsets are still known after the substitution.
        marks = {load: Scalar("load", load.dtype, (load.guard,), load) for load in sweep.reads}
        value = rewrite(sweep.value, lambda node: marks.get(node, node))
        value = substitute(
            value, {a: at for a, at in zip(grid(self.shape), in_grid, strict=True) if isinstance(a, Axis)}
        )
        within = simplify(all_of(map(inside, in_grid, self.shape)))

        def from_local(node: Scalar) -> Scalar:
            if node.op != "load" or node.data not in sweep.reads:
                return node
            index = (at + offset for at, offset in zip(in_local, sweep.reads[node.data], strict=True))
            return self.locals[node.data.data].load(index, node.guard)

        return rewrite(guarded(value, within), from_local)

    def stages(self, kept: Sequence[Buffer]) -> Iterator[Stage]:
        for place, sweep in enumerate(self.chain):
            axes, in_grid, in_local = self.points(self.halos[sweep.result])
            value = self.value(sweep, in_grid, in_local)
            if sweep is self.chain[-1]:
                yield stage(axes, store(sweep.result, in_grid, value))
                return
            local = self.locals[sweep.result] = self.local_for(place)
            yield stage(axes, store(local, in_local, value))
            if sweep.result in kept:
                axes, in_grid, in_local = self.points((0,) * len(self.shape))
                yield stage(axes, store(sweep.result, in_grid, local[in_local]))
