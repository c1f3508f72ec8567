"""Reductions, scans, and the operators that reduce a row and then revisit it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from workbench.ir import Axis, Buffer, Int, Kernel, Operator, Requirement, Scalar, Stage
from workbench.ir.integers import product
from workbench.ir.kernel import extents, grid, map_kernel, real_axes, stage, store
from workbench.ir.primitives import identity_of
from workbench.ir.scalar import apply, as_scalar, const, inside, reduce, select, widened
from workbench.ops.broadcasting import broadcast_read, broadcast_requirements, broadcast_shape, with_item


def _extents(index: Iterable[Int]) -> tuple[Int, ...]:
    return tuple(axis.extent for axis in real_axes(index))


def mean(axes: Sequence[Int], body: Scalar) -> Scalar:
    wide = widened(body)
    return (reduce("add", axes, wide) / as_scalar(product(_extents(axes)), wide.dtype)).cast(body.dtype)


class Stages:
    """Collects a kernel's stages. `keep` computes a value once into a local, and gives the load of it."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []

    def keep(self, name: str, value: Scalar, over: Sequence[Int] = ()) -> Scalar:
        local = Buffer(name, value.dtype, _extents(over))
        self.stages.append(stage(over, store(local, real_axes(over), value)))
        return local[real_axes(over)]

    def softmax(self, scores: Scalar, row: Sequence[Int]) -> Scalar:
        peak = self.keep("peak", reduce("max", row, scores))
        weights = self.keep("weights", apply("exp", scores - peak), row)
        return weights * self.keep("inverse_sum", 1.0 / reduce("add", row, weights))

    def kernel(self, inputs: Sequence[Buffer], index: Sequence[Int], row: Sequence[Int], value: Scalar) -> Kernel:
        """Finish with a stage over `row` that gives the result; the rest of `index` are the outer axes."""
        result = Buffer("out0", value.dtype, extents(index))
        outer = real_axes(position for position in index if position not in row)
        return Kernel(tuple(inputs), (result,), outer, (*self.stages, stage(row, store(result, index, value))))


@dataclass(frozen=True)
class Reduce(Operator):
    """`add`, `mul`, `min`, `max` or `mean` over some dimensions."""

    kind: str
    axes: tuple[int, ...]
    keepdims: bool = False

    @property
    def label(self) -> str:
        return {"add": "sum", "mul": "product", "mean": "mean"}.get(self.kind, f"reduce_{self.kind}")

    def define(self, *inputs: Buffer) -> Kernel:
        (x,) = inputs
        index = grid(x.shape)
        row = [index[d] for d in self.axes]
        kept = [0 if d in self.axes else i for d, i in enumerate(index) if self.keepdims or d not in self.axes]
        return map_kernel(
            inputs, kept, mean(row, x[index]) if self.kind == "mean" else reduce(self.kind, row, x[index])
        )


@dataclass(frozen=True)
class Softmax(Operator):
    """exp(x) / sum(exp(x)) over some dimensions, or its logarithm."""

    axes: tuple[int, ...]
    log: bool = False

    @property
    def label(self) -> str:
        return "log_softmax" if self.log else "softmax"

    def define(self, *inputs: Buffer) -> Kernel:
        index = grid(inputs[0].shape)
        row, x, stages = [index[d] for d in self.axes], widened(inputs[0][index]), Stages()
        if not self.log:
            return stages.kernel(inputs, index, row, stages.softmax(x, row).cast(inputs[0].dtype))
        shifted = x - stages.keep("peak", reduce("max", row, x))
        # Leaving the peak's own 1 out of the sum keeps a log-probability that is smaller than the rounding of 1.
        at_peak = shifted.eq(0)
        others = reduce("add", row, select(at_peak, 0, apply("exp", shifted)))
        log_sum = stages.keep("log_sum", apply("log1p", others + (reduce("add", row, at_peak.cast(x.dtype)) - 1)))
        return stages.kernel(inputs, index, row, (shifted - log_sum).cast(inputs[0].dtype))


@dataclass(frozen=True)
class Norm(Operator):
    """(x - mean) / sqrt(variance + epsilon) over some dimensions; not `centred`, x / sqrt(mean(x^2) + epsilon).

    An optional second operand scales the result and an optional third shifts it; both broadcast to x.
    """

    axes: tuple[int, ...]
    epsilon: float = 1e-5
    centred: bool = True

    @property
    def label(self) -> str:
        return "layer_norm" if self.centred else "rms_norm"

    def define(self, *inputs: Buffer) -> Kernel:
        x, *affine = inputs
        index = grid(x.shape)
        row, value, stages = [index[d] for d in self.axes], widened(x[index]), Stages()
        if self.centred:
            # Measuring from the row's first element keeps the digits that a large mean would take.
            first = [0 if d in self.axes else position for d, position in enumerate(index)]
            value = value - stages.keep("origin", widened(x.load(first, inside(0, product(_extents(row))))))
            value = value - stages.keep("mean", mean(row, value))
        value = value * stages.keep("inverse_deviation", 1.0 / apply("sqrt", mean(row, value * value) + self.epsilon))
        for op, operand in zip(("mul", "add"), affine, strict=False):
            value = apply(op, value, widened(broadcast_read(operand, index)))
        return stages.kernel(inputs, index, row, value.cast(x.dtype))

    def requirements(self, *inputs: Buffer) -> Iterable[Requirement]:
        shapes = [buffer.shape for buffer in inputs]
        reason = "the scale and the bias must broadcast to the input"
        yield from broadcast_requirements(*shapes)
        yield Requirement(len(broadcast_shape(*shapes)), "==", inputs[0].rank, reason)
        yield Requirement(product(broadcast_shape(*shapes)), "==", inputs[0].type.size, reason)


@dataclass(frozen=True)
class Scan(Operator):
    """A running `add`, `mul`, `min` or `max` along one dimension."""

    kind: str
    axis: int
    exclusive: bool = False
    reverse: bool = False

    def define(self, *inputs: Buffer) -> Kernel:
        (x,) = inputs
        index = grid(x.shape)
        extent = x.shape[self.axis]
        step = Axis("step", extent)

        def at(count: Int) -> list[Int]:
            return with_item(index, self.axis, extent - 1 - count if self.reverse else count)

        source = step - int(self.exclusive)
        there = inside(source, extent)
        value = select(there, x.load(at(source), there), const(identity_of(self.kind, x.dtype), x.dtype))
        result = Buffer("out0", x.dtype, x.shape)
        running = stage([step], store(result, at(step), value, combine=self.kind, running=step))
        return Kernel(inputs, (result,), real_axes(index[: self.axis] + index[self.axis + 1 :]), (running,))
