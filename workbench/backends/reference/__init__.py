"""The reference target: every node through the NumPy evaluator. It is slow, and ignores layouts and schedules."""

import time

import numpy as np

from workbench.analysis.liveness import lifetimes
from workbench.backends.program import Arrays, Program, find_sizes
from workbench.errors import InputError
from workbench.ir.evaluate import evaluate_kernel


class ReferenceProgram(Program):
    target = "reference"

    @property
    def source(self) -> str:
        return str(self.graph)

    def run(self, inputs: Arrays, timeline: np.ndarray | None = None) -> Arrays:
        graph, sizes = self.graph, find_sizes(self.graph, inputs)
        needed = lifetimes(graph)
        arrays = dict(inputs)

        def fetch(value: str) -> np.ndarray:
            return arrays[value] if value in arrays else graph.constants[value].array()

        clock = [time.perf_counter()]
        for step, node in enumerate(graph.nodes.values()):
            try:
                results = evaluate_kernel(node.kernel, [fetch(value) for value in node.inputs], sizes)
            except InputError as error:
                raise InputError(f"{node.name}: {error}") from None
            arrays.update(zip(node.outputs, results, strict=True))
            for value in {*node.inputs, *node.outputs}.difference(graph.outputs):
                if value in needed and needed[value][-1] == step:
                    del arrays[value]
            clock.append(time.perf_counter())
        if timeline is not None:
            timeline[:] = clock
        return {name: arrays[name] if name in needed else self.passed_through(name, inputs) for name in graph.outputs}
