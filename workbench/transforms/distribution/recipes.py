"""Ready ways to distribute a whole graph. Each takes one axis of a grid, so that they combine."""

from dataclasses import dataclass

from workbench.analysis.products import products
from workbench.analysis.sharding import reduction_over, splittable_axes, states_under
from workbench.errors import InputError, NotApplicable
from workbench.ir import Node
from workbench.ir.graph import close_match
from workbench.ir.integers import evaluate
from workbench.ir.placement import REPLICATED, Blocks, Grid, as_grid, grid_text
from workbench.ops.communication import Split
from workbench.transforms.base import Draft, Keeps, Transform
from workbench.transforms.distribution.connecting import is_weight
from workbench.transforms.distribution.peeling import peel_lookup, row_indices
from workbench.transforms.distribution.plan import Plan, check_grid, possible_splits

_ROWS_WORTH_SHARDING = 256


@dataclass(frozen=True)
class OverGrid(Transform, abstract=True):
    """`grid` is a number of ranks or a tuple of them, of which this uses the axis `along`."""

    grid: Grid
    along: int = 0

    keeps = Keeps.ROUNDING
    suggested = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "grid", as_grid(self.grid))

    def describe(self, graph: Draft) -> str:
        return f"{self.title()} over {f'axis {self.along} of ' * (len(self.grid) > 1)}{grid_text(self.grid)}"

    def choose(self, plan: Plan) -> None:
        raise NotImplementedError

    def _planned(self, graph: Draft) -> Plan:
        plan = Plan(graph, self.grid)
        before = len(plan.split_nodes(self.along))
        self.choose(plan)
        if len(plan.split_nodes(self.along)) == before:
            raise NotApplicable(f"{type(self).__name__} finds nothing to split in this graph")
        return plan

    def check(self, graph: Draft) -> None:
        check_grid(graph, self.grid, self.along)
        self._planned(Draft(graph.finish(), graph.setting))

    def rewrite(self, graph: Draft) -> None:
        self._planned(graph).commit()


def _cut_inputs(plan: Plan, along: int, dimension: int, least_rank: int) -> None:
    ranks = {name: plan.graph.type(name).rank for name in plan.graph.inputs if not is_weight(plan.graph, name)}
    cut = {name: Blocks(dimension % n) for name, n in ranks.items() if n >= least_rank and -n <= dimension < n}
    plan.spread_forward(along, inputs=cut)
    plan.spread_backward(along, plan.split_nodes(along))


@dataclass(frozen=True)
class ByBatch(OverGrid):
    """Cut the first dimension of every input, and follow it through the graph."""

    def choose(self, plan: Plan) -> None:
        _cut_inputs(plan, self.along, 0, least_rank=1)


@dataclass(frozen=True)
class Spatial(OverGrid):
    """Cut a dimension of the inputs, by default the rows, and exchange halos where windows and stencils need them."""

    dimension: int = -2

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.dimension, int):
            raise InputError(f"dimension must be a whole number, not {self.dimension!r}")

    def describe(self, graph: Draft) -> str:
        return f"{super().describe(graph)}, in dimension {self.dimension}"

    def choose(self, plan: Plan) -> None:
        _cut_inputs(plan, self.along, self.dimension, least_rank=2)


@dataclass(frozen=True)
class TensorParallel(OverGrid):
    """Shard the weights of products: attention by heads, and a pair of layers by the width between them.

    The first product of a pair splits its columns and the second its sum, so each pair needs one all-reduce.
    """

    def _weight_splits(self, plan: Plan, node: Node, *, summed: bool) -> list[Split]:
        """Those that cut a product's weights: its sum, or else its columns, for which the other operand stays whole."""
        kernel, found = node.kernel, []
        if plan.split_of(node, self.along) or not products(kernel):
            return []
        factors = {load.data for each in products(kernel) for load in each.factors if load.op == "load"}
        operands = [(place, value) for place, value in enumerate(node.inputs) if kernel.inputs[place] in factors]
        for split in possible_splits(kernel):
            if bool(reduction_over(kernel, splittable_axes(kernel)[split.axis])) == summed:
                needs, _ = states_under(kernel, split, self.grid[self.along])
                weights = [needs[place] for place, value in operands if is_weight(plan.graph, value)]
                others = [needs[place] for place, value in operands if not is_weight(plan.graph, value)]
                fits = all(isinstance(need, Blocks) if summed else need == REPLICATED for need in others)
                found += [split] * (fits and any(isinstance(need, Blocks) for need in weights))
        return found

    def choose(self, plan: Plan) -> None:
        nodes = plan.graph.ordered()[::-1]
        for node in nodes:
            if any(plan.set(node, self.along, split) for split in self._weight_splits(plan, node, summed=True)):
                feeding = plan.spread_backward(self.along, [node])
                if not any(products(each.kernel) for each in feeding):
                    for each in (node, *feeding):
                        plan.set(each, self.along, None)
        for node in nodes:
            any(plan.set(node, self.along, split) for split in self._weight_splits(plan, node, summed=False))


@dataclass(frozen=True)
class ShardEmbedding(OverGrid):
    """Give each rank a block of an embedding table's rows and of the batch. Ranks fetch the rows that they lack.

    `tables` names the weights; by default, all of at least 256 rows that are looked up.
    """

    tables: tuple[str, ...] = ()

    def choose(self, plan: Plan) -> None:
        graph = plan.graph
        weights = [value for value in graph.values if is_weight(graph, value) and graph.type(value).rank]
        large = [
            value for value in weights if evaluate(graph.type(value).shape[0], graph.sizes) >= _ROWS_WORTH_SHARDING
        ]
        lookups = []
        for table in ([self.tables] if isinstance(self.tables, str) else self.tables) or large:
            if table not in weights:
                raise NotApplicable(f"there is no table {table!r} among the weights{close_match(table, weights)}")
            readers = [node for node in graph.readers(table) if self.tables or row_indices(graph, node, table)]
            lookups += [peel_lookup(graph, node, table, self.grid, self.along) for node in readers]
        plan.spread_forward(self.along, lookups)
        plan.spread_backward(self.along, plan.split_nodes(self.along) if lookups else [])
