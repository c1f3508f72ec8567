"""Malformed nodes and data get an error that names the cause."""

import numpy as np
import pytest
from single_node import Fed, fed, run_node

import workbench as wb
from support import normal

IMAGE = fed(2, 3, 4, 5)
WORDS = Fed(np.array(["a"], object))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Resize", [IMAGE, None, np.float32([1, 2])], {}, "needs 4 scales"),
        ("Resize", [IMAGE, None, np.float32([1, 1, -2, 2])], {}, "must be positive"),
        ("Resize", [IMAGE, None, np.float32([1, 1, 2, 2])], {"mode": "area"}, "mode is 'area'"),
        ("ConvTranspose", [IMAGE, normal(4, 2, 3, 3)], {}, "weights"),
        ("TopK", [IMAGE, [6]], {"outputs": 2}, "6 elements cannot be taken"),
        ("ArgMax", [fed(0, 3)], {}, "at least one element"),
        ("Einsum", [IMAGE], {"equation": "ij->i"}, "does not fit"),
        ("Einsum", [IMAGE], {"equation": "a;b"}, "not an equation"),
        ("Det", [IMAGE], {}, "not square"),
        ("Reshape", [fed(0, 3), [0, -1]], {"allowzero": 1}, "could be anything"),
        ("Squeeze", [IMAGE, [1]], {}, "cannot be squeezed"),
        ("GridSample", [IMAGE, fed(2, 3, 3, 3)], {}, "its grid"),
        ("QuantizeLinear", [IMAGE, normal(2)], {}, "scale or zero point"),
        ("ScatterND", [IMAGE, np.int64([[0]]), fed(1, 3, 4, 4)], {}, "updates"),
        ("Sqrt", [Fed([4])], {}, "'x0' cannot hold int64"),
        ("And", [fed(2), fed(2)], {}, "'x0' cannot hold float32"),
        ("Gather", [fed(3), np.float32([1.7])], {}, "'x1' cannot hold float32"),
        ("Add", [WORDS, WORDS], {}, "cannot hold string"),
        ("ReduceSum", [IMAGE], {"keepdims": "0"}, "'keepdims' must be of the kind INT, not STRING"),
        ("StringNormalizer", [WORDS], {"case_change_action": "upper"}, "case_change_action is 'upper'"),
        ("Unsqueeze", [fed(2), [0, -3]], {}, "repeat"),
        ("Slice", [fed(6), [1, 2], [5, 4], [0, -1]], {}, "repeat"),
        ("Slice", [fed(6), Fed([1, 2]), [5, 4], [0, -1]], {}, "repeat"),
        ("Pad", [fed(3), [1, 2, 1, 2], None, [0, 0]], {}, "repeat"),
        ("Split", [fed(6)], {"num_outputs": 3, "outputs": 2}, "3 parts, but has 2 outputs"),
        ("Split", [fed(6), [2, 2, 2]], {"outputs": 2}, "3 parts, but has 2 outputs"),
        ("GRU", [fed(3, 1, 2), normal(1, 8, 2), normal(1, 8, 2)], {"hidden_size": 2}, "its W"),
        ("RNN", [fed(3, 1, 2), normal(2, 2, 2), normal(2, 2, 2)], {"hidden_size": 2}, "its W"),
        ("RNN", [fed(3, 1, 2), normal(1, 2, 2), normal(1, 2, 2)], {"direction": "back"}, "direction is 'back'"),
        ("NonMaxSuppression", [fed(1, 3, 5), fed(1, 1, 3), [2]], {}, "its boxes"),
        ("InstanceNormalization", [fed(1, 3, 4), normal(3, 4), normal(3, 4)], {}, "its scale"),
        ("BatchNormalization", [IMAGE, *[np.ones(3, np.float32)] * 4], {"outputs": 3}, "first 1 of 3 outputs"),
        ("Resize", [IMAGE, None, np.float32([1, 1, 2, 2]), [2, 3, 4, 4]], {}, "both scales and sizes"),
        ("Gemm", [fed(2, 3), fed(3, 1), fed(2, 4)], {}, "with C added"),
        (
            "DequantizePacked",
            [np.zeros(66, np.uint8)],
            {"format": "gguf:iq2_xxs", "shape": [256], "opset": 29},
            "format",
        ),
    ],
)
def test_malformed_nodes(op, inputs, attributes, message, symbolic):
    with pytest.raises(wb.WorkbenchError, match=message):
        run_node(op, *inputs, symbolic=symbolic, **attributes)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("ScatterElements", [fed(3), Fed([0, 3]), fed(2)], {}),
        ("ScatterND", [fed(3, 2), Fed([[-4]]), fed(1, 2)], {}),
        ("NegativeLogLikelihoodLoss", [fed(2, 3), Fed([0, 3])], {}),
        ("ReverseSequence", [fed(3, 2), Fed([1, 4])], {}),
        ("ReverseSequence", [fed(3, 2), Fed([1, -1])], {}),
        ("RNN", [fed(3, 1, 2), normal(1, 2, 2), normal(1, 2, 2), None, Fed(np.int32([4]))], {"hidden_size": 2}),
        ("RoiAlign", [IMAGE, Fed(np.float32([[0, 0, 2, 2]])), Fed([2])], {}),
        ("TensorScatter", [fed(1, 4, 2), fed(1, 2, 2), Fed([3])], {"opset": 24}),
        ("GroupedMatMul", [fed(1, 2), fed(3, 2, 2), Fed([[3]])], {"opset": 29}),
    ],
)
def test_an_index_out_of_range(target, op, inputs, attributes):
    with pytest.raises(wb.WorkbenchError, match="out of range"):
        run_node(op, *inputs, target=target, **attributes)
