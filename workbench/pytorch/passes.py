"""The compiled forward and backward passes of a graph."""

from collections.abc import Sequence
from functools import cache, partial

from workbench.ir import Graph
from workbench.transforms import Draft, Everywhere, RecognizeAttention, RecognizeGelu, RecognizeNorm
from workbench.transforms.gradients.halves import halves
from workbench.transforms.gradients.reverse import dependents, reverse
from workbench.workspace import Workspace


class Backward:
    """From the `cotangents` of some outputs, and the values that were `saved`, to the `gradients`."""

    def __init__(self, graph: Graph, of: Sequence[str], wrt: Sequence[str], like: Workspace, threads: int) -> None:
        found = reverse(graph, of, wrt, scalars_too=True)
        self.cotangents, self.gradients = found.cotangents, found.gradients
        self.forward_graph, backward = halves(graph, found)
        self.saved = [name for name in backward.inputs if name not in found.cotangents.values()]
        self.workspace = _optimized(backward, f"{like.name}, backward", like)
        self.run = self.workspace.compile("cpu", threads=threads)


class Passes:
    """For one choice of the inputs that need a gradient. `forward` and `backward` are optimised workspaces."""

    def __init__(self, ws: Workspace, wrt: Sequence[str], threads: int) -> None:
        graph = ws.graph
        active = dependents(graph, wrt)
        self.outputs = graph.outputs
        self.differentiable = tuple(name for name in graph.outputs if name in active)
        self.saved: list[str] = []
        self.backward: Workspace | None = None
        if self.differentiable:
            # As single operators, these have gradients that keep far less between the passes.
            for step in map(Everywhere, (RecognizeNorm, RecognizeGelu, RecognizeAttention)):
                graph = step.apply(graph, ws.setting) if step.applies(Draft(graph, ws.setting)) else graph
            self._backward_of = cache(partial(Backward, graph, wrt=wrt, like=ws, threads=threads))
            whole = self._backward_of(self.differentiable)
            graph, self.saved, self.backward = whole.forward_graph, whole.saved, whole.workspace
        self.forward = _optimized(graph, f"{ws.name}, forward", ws)
        self.run_forward = self.forward.compile("cpu", threads=threads)

    def backward_from(self, used: tuple[str, ...]) -> Backward:
        """Zeros for an unused output are not the same: times an infinite slope they give NaN, and an optimiser
        decays a weight whose gradient is zero. They serve only if the shorter pass needs a value that is not saved.
        """
        shorter = self._backward_of(used)
        return shorter if set(shorter.saved) <= set(self.saved) else self._backward_of(self.differentiable)


def _optimized(graph: Graph, name: str, like: Workspace) -> Workspace:
    sizes = {symbol.name: like.sizes[symbol.name] for symbol in graph.symbols if symbol.name in like.sizes}
    ws = Workspace(graph, name, sizes=sizes, machine=like.machine)
    ws.optimize("cpu")
    return ws
