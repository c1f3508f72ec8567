"""Losses."""

from workbench.frontends.onnx.operators.checks import one_of, require_rank, require_shape
from workbench.frontends.onnx.operators.precision import widened
from workbench.frontends.onnx.registry import lowers
from workbench.ir import Buffer, Int, Scalar
from workbench.ir.scalar import TRUE, checked, select
from workbench.ir.types import INT64
from workbench.ops import Softmax, Tensor, tabulate


@lowers("NegativeLogLikelihoodLoss")
@widened
def negative_log_likelihood(
    x: Tensor,
    target: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    one_of("reduction", reduction, ("none", "sum", "mean"))
    require_rank(x, "input", 2)
    require_shape(target, "target", [x.shape[0], *x.shape[2:]])
    require_shape(weights, "weight", [x.shape[1]])

    def look_up(index: list[Int], labels: Buffer) -> tuple[Scalar, Scalar]:
        counts = TRUE if ignore_index is None else labels[index].cast(INT64).ne(ignore_index)
        return checked(labels[index], x.shape[1], counts), counts

    def weight(index: list[Int], labels: Buffer, by_class: Buffer | None) -> Scalar:
        label, counts = look_up(index, labels)
        return counts.cast(x.dtype) if by_class is None else by_class.load([label], counts)

    def loss(index: list[Int], labels: Buffer, by_class: Buffer | None, scores: Buffer) -> Scalar:
        label, counts = look_up(index, labels)
        return select(counts, -scores.load([index[0], label, *index[1:]], counts) * weight(index, labels, by_class), 0)

    losses = tabulate("nll_loss", target.shape, loss, target, weights, x)
    if reduction == "mean":
        return losses.sum() / tabulate("class_weight", target.shape, weight, target, weights).sum()
    return losses.sum() if reduction == "sum" else losses


@lowers("SoftmaxCrossEntropyLoss")
@widened
def softmax_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> list[Tensor]:
    require_rank(scores, "input", 2)
    logs = scores.apply(Softmax((1,), log=True))
    return [negative_log_likelihood(logs, labels, weights, ignore_index=ignore_index, reduction=reduction), logs]
