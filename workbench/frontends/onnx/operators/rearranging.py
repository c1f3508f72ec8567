"""Operators that repeat, shuffle, mask or reverse elements."""

from workbench.errors import ModelError
from workbench.frontends.onnx.operators.checks import one_of, require, require_rank, require_shape
from workbench.frontends.onnx.registry import lowers, sizes_in
from workbench.ir import Buffer, Int, Scalar
from workbench.ir.scalar import as_scalar, checked, checked_count, select
from workbench.ops import Tensor, tabulate, with_item


def repeated(x: Tensor, axis: int, times: Int, extent: Int) -> Tensor:
    """Each element so many `times` in a row along one dimension, which then has `extent` elements."""

    def element(index: list[Int], source: Buffer) -> Scalar:
        return source[with_item(index, axis, index[axis] // times)]

    return tabulate("repeat", with_item(x.shape, axis, extent), element, x)


@lowers("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    if len(counts := sizes_in(repeats)) != x.rank:
        raise ModelError(f"it needs {x.rank} repeat counts for {x.type}, not {len(counts)}")

    def element(index: list[Int], source: Buffer) -> Scalar:
        return source[[position % extent for position, extent in zip(index, x.shape, strict=True)]]

    return tabulate("tile", (extent * count for extent, count in zip(x.shape, counts, strict=True)), element, x)


@lowers("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    require_rank(x, "input", 2)
    shift = None if k is None else k.reshape([])
    known = as_scalar(0) if shift is None else shift.literal

    def element(index: list[Int], source: Buffer, given: Buffer | None) -> Scalar:
        diagonal, edge = as_scalar(index[-1] - index[-2]), known if given is None else given[()]
        assert edge is not None
        return select(diagonal >= edge if upper else diagonal <= edge, source[index], 0)

    return tabulate("triu" if upper else "tril", x.shape, element, x, None if known else shift)


def _check_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    require_rank(x, "input", 4, 4)
    one_of("mode", mode, ("DCR", "CRD"))
    require(x, 1, "<=", blocksize, "its blocksize must be positive")


@lowers("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if mode == "DCR":
        moved = x.reshape([batch, blocksize, blocksize, channels, height, width]).transpose([0, 3, 4, 1, 5, 2])
    else:
        moved = x.reshape([batch, channels, blocksize, blocksize, height, width]).transpose([0, 1, 4, 2, 5, 3])
    return moved.reshape([batch, channels, height * blocksize, width * blocksize])


@lowers("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape[0], x.shape[1], x.shape[2] // blocksize, x.shape[3] // blocksize
    blocks = x.reshape([batch, channels, height, blocksize, width, blocksize])
    moved = blocks.transpose([0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return moved.reshape([batch, channels * blocksize**2, height, width])


@lowers("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    require_rank(x, "input", 2)
    one_of("batch and time axes", (batch_axis, time_axis), ((0, 1), (1, 0)))
    require_shape(lengths, "lengths", [x.shape[batch_axis]])

    def element(index: list[Int], source: Buffer, valid: Buffer) -> Scalar:
        length, time = checked_count(valid[index[batch_axis]], x.shape[time_axis]), index[time_axis]
        mirrored = select(length > time, length - 1 - time, time)
        return source[with_item(index, time_axis, checked(mirrored, x.shape[time_axis]))]

    return tabulate("reverse_sequence", x.shape, element, x, lengths)
