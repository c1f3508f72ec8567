"""The reference target: every node through the NumPy evaluator. It is slow, and ignores layouts and schedules."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.analysis.liveness import lifetimes
from workbench.backends.driver import DrivenProgram
from workbench.backends.program import check_memory
from workbench.backends.segments import Segment, Values
from workbench.errors import InputError
from workbench.ir import Graph, Sizes
from workbench.ir.evaluate import evaluate_kernel
from workbench.ir.integers import evaluate


class ReferenceSegment:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.needed = graph, lifetimes(graph)

    def run(
        self, values: Mapping[str, Any], sizes: Sizes, timeline: np.ndarray | None, into: Values | None = None
    ) -> Values:
        graph = self.graph
        arrays = {name: values[name] for name in graph.inputs}

        def fetch(value: str) -> np.ndarray:
            return arrays[value] if value in arrays else graph.constants[value].array()

        clock = [time.perf_counter()]
        for step, node in enumerate(graph.nodes.values()):
            try:
                check_memory(sum(evaluate(buffer.type.nbytes, sizes) for buffer in node.kernel.outputs))
                results = evaluate_kernel(node.kernel, [fetch(value) for value in node.inputs], sizes)
            except InputError as error:
                raise InputError(f"{node.name}: {error}") from None
            arrays.update(zip(node.outputs, results, strict=True))
            for value in {*node.inputs, *node.outputs}.difference(graph.outputs):
                if value in self.needed and self.needed[value][-1] == step:
                    del arrays[value]
            clock.append(time.perf_counter())
        if timeline is not None:
            timeline[:] = clock
        return {name: arrays[name] for name in graph.outputs}


class ReferenceProgram(DrivenProgram):
    target = "reference"

    @property
    def source(self) -> str:
        return str(self.graph)

    def compile_segments(self, graphs: Sequence[Graph]) -> Sequence[Segment]:
        return [ReferenceSegment(graph) for graph in graphs]
