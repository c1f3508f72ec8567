"""Which axis of each node is split along each axis of the grid, and how one choice spreads to its neighbours."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from workbench.analysis.machine import Setting
from workbench.analysis.sharding import reduction_over, sharding, splittable_axes, states_under
from workbench.errors import NotApplicable
from workbench.ir import ROW_MAJOR, Graph, Int, Kernel, Node
from workbench.ir.integers import calls_of, evaluate
from workbench.ir.placement import Blocks, Grid, Partial, State, Window
from workbench.ir.regions import DYNAMIC
from workbench.ops import Gather
from workbench.ops.communication import Lookup, Sharded, Split
from workbench.transforms.distribution.connecting import connect, disconnect, grid_of
from workbench.transforms.distribution.overlap import ordered_for_overlap
from workbench.transforms.distribution.peeling import peel_reduction
from workbench.transforms.draft import Draft

type Splits = tuple[Split | None, ...]


def check_grid(graph: Draft, grid: Grid, along: int = 0) -> None:
    if (present := grid_of(graph)) not in (None, grid):
        raise NotApplicable(f"this version is distributed on the grid {present}, not {grid}")
    if not isinstance(along, int) or not 0 <= along < len(grid):
        raise NotApplicable(f"the grid {grid} has no axis {along!r}")
    for name in (*graph.inputs, *graph.outputs):
        if graph.type(name) == DYNAMIC:
            raise NotApplicable(f"{name!r} is not an array of a known type, so it cannot be sent between ranks")


def check_splits(graph: Draft, node: Node, grid: Grid, splits: Splits) -> None:
    if not node.symbols.isdisjoint(graph.binders):
        raise NotApplicable("its extents depend on data, so they are not known when its operands are sent")
    sharding(node.kernel, grid, splits)


def possible_splits(kernel: Kernel, unit: Int = 1) -> Iterator[Split]:
    """Parallel axes first. Where an axis is divided, as into heads, cuts at multiples of the divisor come first."""
    places = [position.integer for stage in kernel.stages for load in stage.loads for position in load.index]
    calls = [call for place in places if place is not None for call in calls_of(place) if call.kind == "div"]
    for name, axis in splittable_axes(kernel).items():
        units = [call.right * unit for call in calls if call.left == axis]
        yield from (Split(name, each) for each in dict.fromkeys([*units, unit, 1]) if axis.extent % each == 0)


class Plan:
    """Takes the distribution out of a draft, to be changed here and put back by `commit`."""

    def __init__(self, graph: Draft, grid: Grid) -> None:
        self.graph, self.grid = graph, grid
        self.algorithms = disconnect(graph)
        self.splits: dict[str, Splits] = {}
        for node in list(graph.nodes.values()):
            if isinstance(node.op, Sharded):
                graph.update(node, op=node.op.op)
                # Another transformation may have changed the kernel under its splits.
                with suppress(NotApplicable):
                    self.assign(node, node.op.splits if node.op.grid == grid else ())

    def assign(self, node: Node, splits: Splits) -> None:
        check_splits(self.graph, node, self.grid, splits)
        self.splits[node.name] = splits or (None,) * len(self.grid)

    def split_of(self, node: Node, along: int) -> Split | None:
        return self.splits[node.name][along] if node.name in self.splits else None

    def set(self, node: Node, along: int, split: Split | None) -> bool:
        """False, and no change, if the node cannot be split so."""
        splits = list(self.splits.get(node.name, [None] * len(self.grid)))
        splits[along] = split
        try:
            self.assign(node, tuple(splits))
        except NotApplicable:
            return False
        return True

    def _options(
        self, node: Node, along: int, unit: Int
    ) -> Iterator[tuple[Split, tuple[State, ...], tuple[State, ...]]]:
        for split in possible_splits(node.kernel, unit):
            with suppress(NotApplicable):
                yield split, *states_under(node.kernel, split, self.grid[along])

    def _states(self, node: Node, along: int) -> tuple[tuple[State, ...], tuple[State, ...]] | None:
        if isinstance(node.op, Lookup) and node.op.along == along:
            return (Blocks(0), Blocks(0)), (Blocks(0),)
        split = self.split_of(node, along)
        return states_under(node.kernel, split, self.grid[along]) if split else None

    def _follow(self, node: Node, along: int, position: int, held: Blocks) -> bool:
        """Split a node so that one of its inputs can stay where it is, or needs only a halo."""
        options = [
            (split, needs[position], results[0]) for split, needs, results in self._options(node, along, held.unit)
        ]
        parallel = [(split, need) for split, need, result in options if not isinstance(result, Partial)]
        ranked = [split for split, need in parallel if need == held]
        ranked += [s for s, need in parallel if isinstance(need, Blocks | Window) and need.dimension == held.dimension]
        ranked += [split for split, need, _ in options if need == held]
        return any(self.set(node, along, split) for split in ranked)

    def spread_forward(self, along: int, seeds: Iterable[Node] = (), inputs: Mapping[str, Blocks] = {}) -> None:
        """From these nodes' results, and from inputs that are taken to be in blocks. The largest operand leads."""
        graph, held, seeded = self.graph, dict(inputs), {node.name for node in seeds}
        for node in graph.ordered():
            operands = [(position, value) for position, value in enumerate(node.inputs) if value in held]
            operands.sort(key=lambda each: -evaluate(graph.type(each[1]).nbytes, graph.sizes))
            if operands and self._states(node, along) is None:
                any(self._follow(node, along, position, held[value]) for position, value in operands)
            if (operands or node.name in seeded) and (states := self._states(node, along)):
                results = zip(node.outputs, states[1], strict=True)
                held.update({value: state for value, state in results if isinstance(state, Blocks)})

    def _wanted(self, value: str, along: int) -> Blocks | None:
        """The blocks that all readers need of a value, if they agree."""
        needs: set[State | None] = set()
        for reader in self.graph.readers(value):
            states = self._states(reader, along)
            needs.update(states and states[0][place] for place, each in enumerate(reader.inputs) if each == value)
        return need if len(needs) == 1 and isinstance(need := needs.pop(), Blocks) else None

    def spread_backward(self, along: int, seeds: Iterable[Node]) -> list[Node]:
        """Split the nodes of whose results each rank needs only a block. Those nodes are returned."""
        pending, changed = list(seeds), []
        while pending:
            for node in filter(None, map(self.graph.producer, pending.pop().inputs)):
                wanted = tuple(self._wanted(value, along) for value in node.outputs)
                if self._states(node, along) or wanted[0] is None:
                    continue
                options = self._options(node, along, wanted[0].unit)
                if any(results == wanted and self.set(node, along, split) for split, _, results in options):
                    pending.append(node)
                    changed.append(node)
        return changed

    def split_nodes(self, along: int) -> list[Node]:
        return [node for node in self.graph.nodes.values() if self._states(node, along)]

    def _pieces(self, node: Node, splits: Splits) -> list[tuple[Node, Splits]]:
        axes = [splittable_axes(node.kernel)[split.axis] if split else None for split in splits]
        reductions = [reduction_over(node.kernel, axis) if axis else None for axis in axes]
        reduction = next(filter(None, reductions), None)
        if reduction is None or [store.value for store in node.kernel.stages[0].stores] == [reduction]:
            return [(node, splits)]
        terms, rest = peel_reduction(self.graph, node, reduction)
        return [
            (terms, tuple(s if axis in terms.kernel.all_axes else None for s, axis in zip(splits, axes, strict=True))),
            (rest, tuple(None if summed else s for s, summed in zip(splits, reductions, strict=True))),
        ]

    def commit(self) -> None:
        graph = self.graph
        for name, chosen in self.splits.items():
            for node, splits in self._pieces(graph[name], chosen) if name in graph.nodes else ():
                if any(splits):
                    graph.update(node, op=Sharded(node.op, self.grid, splits))
        for node in graph.nodes.values():
            for value in node.inputs if isinstance(node.op, Lookup) else ():
                graph.set_layout(value, ROW_MAJOR)
        connect(graph, self.grid, self.algorithms)


def undistribute(graph: Draft) -> None:
    if grid := grid_of(graph):
        Plan(graph, grid)
        for node in [node for node in graph.nodes.values() if isinstance(node.op, Lookup)]:
            graph.replace(node, Gather(), node.inputs)


def undistributed(graph: Graph, setting: Setting) -> Graph:
    undistribute(draft := Draft(graph, setting))
    return draft.finish()


def connected(graph: Graph, setting: Setting) -> tuple[Graph, Grid]:
    """A distributed graph with exactly the communication that it needs, whatever was done to it since."""
    if (grid := grid_of(graph)) is None:
        raise NotApplicable(
            'this version is not distributed; first call optimize("mpi", ranks=...), or apply Distribute'
        )
    Plan(draft := Draft(graph, setting), grid).commit()
    return ordered_for_overlap(draft.finish()), grid
