"""The communication that a graph's splits imply. It is always derived afresh, so no edit can leave it stale."""

from collections.abc import Iterator, Mapping

from workbench.analysis.sharding import Sharding, sharding
from workbench.ir import ROW_MAJOR, GraphBuilder, GraphView, Node
from workbench.ir.placement import REPLICATED, Algorithm, Blocks, Grid, OnFirst, Partial, Placement
from workbench.ops import Copy
from workbench.ops.communication import Collective, Communication, Halo, Lookup, Move, Sharded

type Algorithms = Mapping[tuple[str, str, int], Algorithm]  # by value, kind of collective and grid axis


def grid_of(graph: GraphView) -> Grid | None:
    """None if the graph is not distributed."""
    ops = (node.op for node in graph.nodes.values())
    return next((op.grid for op in ops if isinstance(op, Sharded | Communication | Lookup)), None)


def is_weight(graph: GraphView, value: str) -> bool:
    """Each rank is given its share of a weight once, so a weight is never moved."""
    return value in graph.constants or value in graph.defaults


def unmoved(graph: GraphView, value: str) -> str:
    """The value of which this one is a copy in another placement, or else itself."""
    while (source := graph.producer(value)) and isinstance(source.op, Communication):
        value = source.inputs[0]
    return value


def node_sharding(node: Node, grid: Grid) -> Sharding:
    op = node.op
    if isinstance(op, Communication):
        return Sharding((op.source,), (op.target,))
    if isinstance(op, Lookup):
        return Sharding((op.placement,) * 2, (op.placement,))
    return sharding(node.kernel, grid, op.splits if isinstance(op, Sharded) else ())


def placements(graph: GraphView, grid: Grid) -> dict[str, Placement]:
    """Of every value that is not a weight."""
    found = {name: Placement.everywhere(grid, OnFirst()) for name in graph.inputs if name not in graph.defaults}
    for node in graph.nodes.values():
        found.update(zip(node.outputs, node_sharding(node, grid).results, strict=True))
    return found


def disconnect(graph: GraphBuilder) -> Algorithms:
    """Take the communication out. The algorithms that were chosen for it are returned, for `connect`."""
    collectives: list[tuple[str, Collective]] = []
    sources: dict[str, str] = {}  # of the outputs
    renamed: dict[str, str] = {}
    for name in [node.name for node in graph.ordered() if isinstance(node.op, Communication)]:
        node = graph[name]
        (source,), (moved,) = node.inputs, node.outputs
        graph.remove(node)
        graph.redirect(moved, source)
        del graph.values[moved]
        if moved in graph.outputs:
            sources[moved] = source
        if isinstance(node.op, Collective):
            collectives.append((source, node.op))
    for output, source in sources.items():
        if graph.producer(source) and source not in graph.outputs:
            graph.rename(source, renamed.setdefault(source, output))
        else:  # later steps have found it to be an input, a weight or another output
            graph.add(Copy(), [renamed.get(source, source)], [output], name=output)
    return {(renamed.get(value, value), op.label, op.along): op.algorithm for value, op in collectives}


def _covers(held: Placement, need: Placement) -> bool:
    return all(state in (wanted, REPLICATED) for state, wanted in zip(held.states, need.states, strict=True))


def _route(held: Placement, need: Placement) -> Iterator[tuple[type[Communication], Placement]]:
    """The steps from one placement to another that covers `need`."""
    for along, (state, wanted) in enumerate(zip(held.states, need.states, strict=True)):
        if isinstance(state, Partial):
            scatters = isinstance(wanted, Blocks) and all(c.dimension != wanted.dimension for c in held.cuts.values())
            yield Collective, (held := held.with_state(along, wanted if scatters else REPLICATED))
    turns = any(cut.dimension != need.cuts.get(along, cut).dimension for along, cut in held.cuts.items())
    if turns or OnFirst() in (*held.states, *need.states):
        yield Move, need
        return
    for along, cut in held.cuts.items():
        if (wanted := need.states[along]) != cut:
            yield Collective if wanted == REPLICATED else Halo, (held := held.with_state(along, wanted))


class _Connector:
    def __init__(self, graph: GraphBuilder, grid: Grid, algorithms: Algorithms) -> None:
        self.graph, self.algorithms = graph, algorithms
        self.copies = {value: {held: value} for value, held in placements(graph, grid).items()}

    def _add(self, value: str, kind: type[Communication], source: Placement, target: Placement) -> None:
        graph, copies = self.graph, self.copies[value]
        op = kind(source, target, results=(graph.type(value),))
        if kind is Collective:
            algorithm = self.algorithms.get((value, op.label, op.along), Algorithm())
            op = Collective(source, target, algorithm, results=op.results)
        producer = graph.producer(value)
        name = f"{producer.name if producer else value}/{op.label.split()[0]}"
        graph.set_layout(copies[source], ROW_MAJOR)
        copies[target] = graph.add(
            op, [copies[source]], name=name, origins=producer.origins if producer else ()
        ).outputs[0]

    def fetch(self, value: str, need: Placement, *, exactly: bool = False) -> str:
        """A copy of the value of which each rank has at least what it needs."""
        copies = self.copies[value]
        if need in copies:
            return copies[need]
        held = next((each for each in copies if _covers(each, need)), next(iter(copies)))
        moves = not _covers(held, need) or OnFirst() in need.states
        for kind, target in list(_route(held, need)) if moves else ():
            if target not in copies:
                self._add(value, kind, held, target)
            held = target
        if exactly and held != need:
            self._add(value, Move, held, held := need)
        return copies[held]


def connect(graph: GraphBuilder, grid: Grid, algorithms: Algorithms) -> None:
    """Add the communication to a graph that has none. The caller's arrays start and end on the first rank."""
    connector = _Connector(graph, grid, algorithms)
    for node in graph.ordered():
        inputs = tuple(
            value if is_weight(graph, value) else connector.fetch(value, need, exactly=isinstance(node.op, Lookup))
            for value, need in zip(node.inputs, node_sharding(node, grid).needs, strict=True)
        )
        if inputs != node.inputs:
            graph.update(node, inputs=inputs)
    for output in dict.fromkeys(filter(graph.producer, graph.outputs)):
        gathered = connector.fetch(output, Placement.everywhere(grid, OnFirst()))
        graph.rename(output, graph.fresh_value(f"{output}/parts"))
        graph.rename(gathered, output)
