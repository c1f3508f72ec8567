"""Choosing each product's precision: the fastest mix whose error, measured on the user's inputs, is within a tolerance.

The formats form a ladder from the most precise to the fastest. The whole model climbs it for as long as it passes.
Between the last rung that passes and the first that fails, each kernel's own effect on the outputs is measured, and
those that save the most time for their error move up.
"""

import bisect
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from numbers import Real

from workbench.analysis.cost import node_cost
from workbench.analysis.diff import changed_nodes
from workbench.analysis.machine import Gpu, Setting
from workbench.analysis.products import products
from workbench.backends.program import Arrays, Feed, Program
from workbench.errors import InputError
from workbench.ir import Graph, Node
from workbench.ir.arrays import on_host
from workbench.ops.random import seeded
from workbench.transforms.base import Draft
from workbench.transforms.encodings import LONGEST_BLOCK
from workbench.transforms.halving import HalvePrecision
from workbench.transforms.precision import LowerPrecision, MixPrecisions
from workbench.tuning.verification import compare

# Only this share of the tolerance is spent. A mix that is fitted to one input has erred 1.6 times as much on others.
MARGIN = 0.5
_CPU_RUNGS = (("int16", 128), ("int16", LONGEST_BLOCK), ("bfloat16", 128), ("int8", 128))
CPU_LADDER = tuple(LowerPrecision("", format, block) for format, block in _CPU_RUNGS)
GPU_LADDER = (HalvePrecision(""),)
_WORTHWHILE = 0.03  # of the time of a kernel, or of the model
_UNEVENNESS = 4  # how many times less harmful than the average the mildest kernels may be

type Lowering = LowerPrecision | HalvePrecision
type Mix = Mapping[str, Lowering]


class Search:
    def __init__(
        self, graph: Graph, setting: Setting, feeds: Sequence[Feed], compile_: Callable[[Graph], Program]
    ) -> None:
        self.graph, self.setting, self.feeds, self.compile = graph, setting, feeds, compile_
        self.seconds = {name: node_cost(graph, node, setting).seconds for name, node in graph.nodes.items()}
        self.savings: dict[Lowering | None, float] = {None: 0.0}
        self._programs: list[Program] = []  # kept, so that later mixes find their weights encoded
        self.expected = self.outputs({})

    def outputs(self, mix: Mix, *, keep: bool = False) -> list[Arrays]:
        program = self.compile(MixPrecisions(tuple(mix.values()), 0, 0).apply(self.graph, self.setting))
        self._programs += [program] * keep
        return [{name: on_host(array) for name, array in program(feed).items()} for feed in self.feeds]

    def error(self, found: list[Arrays], expected: list[Arrays] | None = None) -> float:
        pairs = zip(found, expected or self.expected, strict=True)
        return max(compare(ours[name], theirs[name], math.inf).error for ours, theirs in pairs for name in theirs)

    def predict(self, rung: Lowering) -> dict[Lowering, float]:
        """The seconds that each step of a rung saves. All are taken at once, as neighbours share their conversions."""
        draft, steps = Draft(self.graph, self.setting), dict[str, Lowering]()
        for name, node in self.graph.nodes.items():
            if products(node.kernel) and (step := replace(rung, node=name)).applies(draft):
                step.rewrite(draft)
                steps[name] = step
        savings = dict.fromkeys(steps.values(), 0.0)
        for node in changed_nodes(self.graph, draft)[1]:
            saved = self.seconds.get(node.name, 0.0) - node_cost(draft, node, self.setting).seconds
            for name in (sharers := _served_by(node, draft, steps)):
                savings[steps[name]] += saved / len(sharers)
        return savings

    def gain(self, step: Lowering, mix: Mix) -> float:
        return self.savings[step] - self.savings[mix.get(step.node)]

    def upgrades(self, mix: Mix, rung: Lowering) -> list[Lowering]:
        self.savings.update((steps := self.predict(rung)).items())
        return [step for step in steps if self.gain(step, mix) > _WORTHWHILE * self.seconds[step.node]]

    def worthwhile(self, upgrades: list[Lowering], mix: Mix, share: float = 1.0) -> bool:
        seconds = sum(self.seconds.values()) - sum(self.savings[step] for step in mix.values())
        return min(share, 1.0) * sum(self.gain(step, mix) for step in upgrades) > _WORTHWHILE * seconds

    def fastest_within(self, allowed: float) -> tuple[Mix, float]:
        mix: Mix = {}
        outputs = self.expected
        for rung in GPU_LADDER if isinstance(self.setting.machine, Gpu) else CPU_LADDER:
            upgrades = self.upgrades(mix, rung)
            if not self.worthwhile(upgrades, mix):
                continue
            higher = _with(mix, upgrades)
            if (error := self.error(found := self.outputs(higher, keep=True))) > allowed:
                return self.part_of_the_way(mix, outputs, upgrades, allowed, error)
            mix, outputs = higher, found
        return mix, self.error(outputs)

    def part_of_the_way(
        self, mix: Mix, outputs: list[Arrays], upgrades: list[Lowering], allowed: float, error_of_all: float
    ) -> tuple[Mix, float]:
        errors = {0: self.error(outputs)}
        # Independent errors add as squares, which tells roughly how many of the upgrades there is room for.
        room = (allowed**2 - errors[0] ** 2) / error_of_all**2
        if mix and not self.worthwhile(upgrades, mix, _UNEVENNESS * room):
            return mix, errors[0]
        harm = {step: self.error(self.outputs(_with(mix, [step])), outputs) for step in upgrades}
        order = sorted(upgrades, key=lambda step: harm[step] ** 2 / self.gain(step, mix))

        def fails(count: int) -> bool:
            errors[count] = self.error(self.outputs(_with(mix, order[:count])))
            return errors[count] > allowed

        bisect.bisect_left(range(1, len(order)), True, key=fails)
        count = max(count for count, error in errors.items() if error <= allowed)
        return _with(mix, order[:count]), errors[count]


def _served_by(node: Node, graph: Draft, lowered: Container[str]) -> set[str]:
    """The lowered products that a node's change counts for: itself, else those it feeds, else those that feed it."""
    readers = [reader for value in node.outputs for reader in graph.readers(value)]
    nearest = ([node], readers, filter(None, map(graph.producer, node.inputs)))
    return next(filter(None, ({each.name for each in nodes if each.name in lowered} for nodes in nearest)), set())


def _with(mix: Mix, steps: Sequence[Lowering]) -> Mix:
    return {**mix, **{step.node: step for step in steps}}


@seeded(0)
def mix_precisions(
    graph: Graph, setting: Setting, tolerance: float, feeds: Sequence[Feed], compile_: Callable[[Graph], Program]
) -> MixPrecisions | None:
    """The step that lowers precision as far as the tolerance allows, or None if it allows nothing that is faster."""
    if not isinstance(tolerance, Real) or not 0 < tolerance < 1:
        raise InputError(f"a tolerance is a relative error between 0 and 1, such as 1e-3, not {tolerance!r}")
    if not feeds:
        raise InputError("a tolerance is measured on real inputs: pass inputs=feed, or a list of feeds")
    mix, error = Search(graph, setting, feeds, compile_).fastest_within(MARGIN * tolerance)
    return MixPrecisions(tuple(mix.values()), float(tolerance), error) if mix else None
