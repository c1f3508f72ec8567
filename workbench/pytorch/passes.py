"""The compiled forward and backward passes of a graph."""

from collections.abc import Sequence

from workbench.ir import Graph
from workbench.transforms import Draft, Everywhere, RecognizeAttention, RecognizeGelu, RecognizeNorm
from workbench.transforms.gradients.halves import halves
from workbench.transforms.gradients.reverse import dependents, reverse
from workbench.workspace import Workspace


class Passes:
    """For one choice of the inputs that need a gradient. `forward` and `backward` are optimised workspaces."""

    def __init__(self, ws: Workspace, wrt: Sequence[str], threads: int) -> None:
        graph = ws.graph
        active = dependents(graph, wrt)
        self.outputs = graph.outputs
        self.differentiable = [name for name in graph.outputs if name in active]
        self.backward: Workspace | None = None
        if self.differentiable:
            # As single operators, these have gradients that keep far less between the passes.
            for step in map(Everywhere, (RecognizeNorm, RecognizeGelu, RecognizeAttention)):
                graph = step.apply(graph, ws.setting) if step.applies(Draft(graph, ws.setting)) else graph
            found = reverse(graph, self.differentiable, wrt, scalars_too=True)
            self.cotangents, self.gradients = found.cotangents, found.gradients
            graph, backward = halves(graph, found)
            self.backward = _optimized(backward, f"{ws.name}, backward", ws)
            self.run_backward = self.backward.compile("cpu", threads=threads)
            self.saved = [name for name in backward.inputs if name not in found.cotangents.values()]
        self.forward = _optimized(graph, f"{ws.name}, forward", ws)
        self.run_forward = self.forward.compile("cpu", threads=threads)


def _optimized(graph: Graph, name: str, like: Workspace) -> Workspace:
    sizes = {symbol.name: like.sizes[symbol.name] for symbol in graph.symbols if symbol.name in like.sizes}
    ws = Workspace(graph, name, sizes=sizes, machine=like.machine)
    ws.optimize("cpu")
    return ws
