"""Calls that the ONNX exporter would get wrong without a word. They are spelled in other calls, or else refused.

Being made for inference, it exports batch normalisation with its running statistics even in training mode, and drops
the dropout within attention and an embedding's padding row. Some arguments it simply ignores.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import _reduction, functional
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils import _pytree as pytree

from workbench.errors import ModelError
from workbench.frontends.onnx import lowers
from workbench.frontends.torch.resampling import ADAPTIVE_POOLS, DOMAIN, interpolate
from workbench.ops import Tensor, pointwise
from workbench.transforms.gradients.scalars import detached


@lowers("Detach", domain=DOMAIN)
def detach(x: Tensor) -> Tensor:
    return pointwise("detach", detached, x)


def without_slope(x: torch.Tensor) -> torch.Tensor:
    return torch.onnx.ops.symbolic(f"{DOMAIN}::Detach", [x.detach()], dtype=x.dtype, shape=x.shape, version=1)


def _batch_norm(call: dict[str, Any]) -> torch.Tensor | None:
    if not call["training"]:
        return None
    x, momentum = call["input"], call["momentum"]
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    axes, by_channel = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
    mean = wide.mean(axes, keepdim=True)
    centred = wide - mean
    variance = (centred * centred).mean(axes, keepdim=True)
    count = x.numel() // x.shape[1]
    for running, measured in ((call["running_mean"], mean), (call["running_var"], variance * count / (count - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + without_slope(measured).reshape(-1) * momentum)
    result = centred / torch.sqrt(variance + call["eps"])
    if call["weight"] is not None:
        result = result * call["weight"].reshape(by_channel)
    return (result if call["bias"] is None else result + call["bias"].reshape(by_channel)).to(x.dtype)


def _instance_norm(call: dict[str, Any]) -> None:
    if call["use_input_stats"] and call["running_mean"] is not None:
        raise ModelError("instance normalisation that tracks running statistics can be imported only after eval()")


def _embedding(call: dict[str, Any]) -> torch.Tensor | None:
    if call["scale_grad_by_freq"] or call["max_norm"] is not None:
        raise ModelError("an embedding with scale_grad_by_freq or max_norm cannot be imported")
    if call["padding_idx"] is None or not call["weight"].requires_grad:
        return None
    rows = functional.embedding(call["input"], call["weight"])
    is_padding = call["input"] == call["padding_idx"] % len(call["weight"])
    return torch.where(is_padding.unsqueeze(-1), without_slope(rows), rows)


def _embedding_bag(call: dict[str, Any]) -> torch.Tensor:
    """The exporter gives a loop over the bags, whose shapes are data."""
    indices, offsets, scales = call["input"], call["offsets"], call["per_sample_weights"]
    rows = _embedding(call)
    rows = functional.embedding(indices, call["weight"]) if rows is None else rows
    rows = (rows if scales is None else rows * scales.unsqueeze(-1)).flatten(0, -2)
    places = torch.arange(rows.shape[0])
    if indices.ndim == 2:
        count, bags = indices.shape[0], places // indices.shape[1]
    else:
        starts = places.new_zeros(rows.shape[0] + 1).scatter_add(0, offsets.long(), torch.ones_like(offsets).long())
        count, bags = offsets.shape[0] - call["include_last_offset"], starts.cumsum(0)[:-1] - 1
    if call["padding_idx"] is not None:  # it goes to a spare bag, as does what follows the last offset
        bags = torch.where(indices.flatten() == call["padding_idx"] % len(call["weight"]), count, bags)
    sizes = places.new_zeros(count + 1).scatter_add(0, bags, torch.ones_like(bags)).unsqueeze(1)
    empty, targets = rows.new_zeros(count + 1, rows.shape[1]), bags.unsqueeze(1).expand_as(rows)
    if call["mode"] == "max":
        return torch.where(sizes > 0, (empty - torch.inf).scatter_reduce(0, targets, rows, "amax"), 0)[:-1]
    totals = empty.scatter_add(0, targets, rows)
    return (totals / sizes.clamp(min=1) if call["mode"] == "mean" else totals)[:-1]


def _reduction_of(call: dict[str, Any]) -> str:
    if call["size_average"] is None and call["reduce"] is None:
        return call["reduction"]
    return _reduction.legacy_get_string(call["size_average"], call["reduce"])


def _class_axis(call: dict[str, Any]) -> int:
    return min(call["input"].ndim - 1, 1)


def _weighted(call: dict[str, Any], x: torch.Tensor) -> torch.Tensor:
    return x if call["weight"] is None else x * call["weight"].reshape(-1, *[1] * (x.ndim - 1 - _class_axis(call)))


def _at_target(call: dict[str, Any], x: torch.Tensor) -> torch.Tensor:
    """The weighted element of each sample's class; 0 for a sample that is ignored."""
    axis, ignored = _class_axis(call), call["target"] == call["ignore_index"]
    classes = torch.where(ignored, 0, call["target"]).reshape(x.narrow(axis, 0, 1).shape)
    return torch.where(ignored, 0, _weighted(call, x).gather(axis, classes).squeeze(axis))


def _nll_loss(call: dict[str, Any]) -> torch.Tensor | None:
    """With a dynamic size, PyTorch takes a loss that is not reduced for a scalar, and drops a later sum."""
    return _at_target(call, -call["input"]) if _reduction_of(call) == "none" else None


def _cross_entropy(call: dict[str, Any]) -> torch.Tensor | None:
    """As `_nll_loss`. The exporter also drops label smoothing, and takes no probabilities as the target."""
    x, target, smoothing, reduction = call["input"], call["target"], call["label_smoothing"], _reduction_of(call)
    if not smoothing and not target.is_floating_point() and reduction != "none":
        return None
    surprise = -x.log_softmax(axis := _class_axis(call))
    if target.is_floating_point():
        losses = (_weighted(call, surprise) * (target * (1 - smoothing) + smoothing / x.shape[axis])).sum(axis)
        shares = torch.ones_like(losses)
    else:
        losses, shares = _at_target(call, surprise), _at_target(call, torch.ones_like(x))
        if smoothing:
            uniform = torch.where(target == call["ignore_index"], 0, _weighted(call, surprise).mean(axis))
            losses = (1 - smoothing) * losses + smoothing * uniform
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / shares.sum()


def _pad(call: dict[str, Any]) -> torch.Tensor | None:
    """PyTorch takes what it repeats from the whole input; ONNX from what negative amounts leave of it."""
    amounts = call["pad"]
    if call["mode"] not in ("reflect", "replicate") or not any(statically_known_true(each < 0) for each in amounts):
        return None
    padded = functional.pad(call["input"], [torch.sym_max(each, 0) for each in amounts], call["mode"])
    return functional.pad(padded, [torch.sym_min(each, 0) for each in amounts])


# Each takes a call's arguments by name, and gives its result, or None if the exporter does it justice.
_RESPELLED: dict[Callable[..., Any], Callable[[dict[str, Any]], torch.Tensor | None]] = {
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding_bag,
    functional.cross_entropy: _cross_entropy,
    functional.nll_loss: _nll_loss,
    functional.interpolate: interpolate,
    functional.pad: _pad,
}


def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **options: Any) -> torch.Tensor:
    """A query that may see no key gives 0, where the exporter gives a mean of the values, or NaN."""
    if attn_mask is None:
        return functional.scaled_dot_product_attention(query, key, value, None, *args, **options)
    is_bias = attn_mask.is_floating_point()
    sees = (attn_mask != -torch.inf if is_bias else attn_mask).any(-1, keepdim=True)
    mask = torch.where(sees, attn_mask, 0) if is_bias else attn_mask
    mixed = functional.scaled_dot_product_attention(query, key, value, mask, *args, **options)
    # Left to broadcast, an example with a batch of 1 can fix that size.
    zeroed = torch.where(sees.expand_as(mixed), mixed, 0)
    # The exporter traces again, and for a bias that is trained gets other strides, which a later view would not suit.
    order = mixed.dim_order()
    laid_out = zeroed.permute(order).clone(memory_format=torch.contiguous_format)
    return laid_out.movedim(tuple(range(mixed.ndim)), order)


def _logcumsumexp(input: torch.Tensor, dim: int) -> torch.Tensor:
    """The exporter subtracts the whole row's maximum, below which earlier sums vanish."""
    rows = torch.atleast_1d(input).movedim(dim, -1)
    places = torch.arange(rows.shape[-1])
    sums = torch.where(places <= places.unsqueeze(1), rows.unsqueeze(-2), -torch.inf).logsumexp(-1)
    return sums.movedim(-1, dim).reshape(input.shape)


# These have no signature to bind.
_BUILT_IN: dict[Callable[..., Any], Callable[..., torch.Tensor]] = {
    functional.scaled_dot_product_attention: _attention,
    torch.logcumsumexp: _logcumsumexp,
    torch.Tensor.logcumsumexp: _logcumsumexp,
    **ADAPTIVE_POOLS,
}

# A mode sees such a call as a whole, unless it asks to see the calls within.
_MADE_OF_OTHERS = (functional.multi_head_attention_forward, functional.linear_cross_entropy)


class _Within(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return respelled(func, args, kwargs or {})


def respelled(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a call, made so that the exporter does it justice."""
    if function in _BUILT_IN:
        return _BUILT_IN[function](*args, **kwargs)
    if function in _MADE_OF_OTHERS:
        with _Within():
            return redispatch_function(function, (torch.Tensor,), args, kwargs)
    if function in _RESPELLED:
        call = inspect.signature(function).bind(*args, **kwargs)
        call.apply_defaults()
        if (result := _RESPELLED[function](call.arguments)) is not None:
            return result
    return function(*args, **kwargs)


def _is_matrix_norm(call: dict[str, Any]) -> bool:
    return call["ord"] is not None and call["self"].meta["val"].ndim == 2


# By operator, the argument that the exporter ignores, and whether a call depends on it.
_IGNORED: dict[str, tuple[str, Callable[[dict[str, Any]], Any]]] = {
    "avg_pool2d": ("divisor_override", lambda call: call["divisor_override"]),
    "avg_pool3d": ("divisor_override", lambda call: call["divisor_override"]),
    "batch_norm": ("training", lambda call: call["training"] and call["running_mean"] is not None),
    "native_batch_norm": ("training", lambda call: call["training"] and call["running_mean"] is not None),
    "cross_entropy_loss": ("label_smoothing", lambda call: call["label_smoothing"]),
    "linalg_norm": ("keepdim", lambda call: call["keepdim"] and call["dim"] is None and not _is_matrix_norm(call)),
    "linalg_vector_norm": ("keepdim", lambda call: call["keepdim"] and call["dim"] is None),
    "multinomial": ("replacement", lambda call: not call["replacement"] and call["num_samples"] != 1),
    "scatter_reduce": ("reduce", lambda call: call["reduce"] == "mean"),
}


def refuse_ignored_arguments(traced: torch.export.ExportedProgram) -> None:
    graphs = (each.graph for each in traced.graph_module.modules() if isinstance(each, torch.fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)):
        if (name := node.target.overloadpacket.__name__.removesuffix("_")) in _IGNORED:
            defaults = {each.name: each.default_value for each in node.target._schema.arguments}
            call = defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs
            argument, matters = _IGNORED[name]
            if matters(call):
                raise ModelError(
                    f"PyTorch's exporter would ignore {argument}={call[argument]!r} in this call of {name}; "
                    "write it with other operators"
                )


def _give_constant(graph: onnx_ir.Graph, node: onnx_ir.Node, place: int, value: float) -> None:
    constant = onnx_ir.node("Constant", [], {"value": onnx_ir.tensor(np.array(value))})
    graph.insert_before(node, constant)
    constant.outputs[0].name = f"{node.outputs[0].name}_given"
    node.replace_input_with(place, constant.outputs[0])


def restore_attention_dropout(graph: onnx_ir.Graph) -> None:
    """It is exported with a ratio, but without the flag that turns it on."""
    for node in list(graph):
        if node.op_type == "Dropout" and (len(node.inputs) == 2 or (len(node.inputs) == 3 and node.inputs[2] is None)):
            node.resize_inputs(3)
            _give_constant(graph, node, 2, True)


def restore_float64_literals(graph: onnx_ir.Graph) -> None:
    """A call's number, such as `alpha=0.1`, is exported in 32 bits and then cast to the tensors' type."""
    for node in [each for each in graph if each.op_type in ("Cast", "CastLike") and "node" in each.meta]:
        call, (source, *_) = node.meta["node"], node.inputs
        given = onnx_ir.convenience.get_const_tensor(source) if source and source.producer() else None
        if given is not None and given.dtype == onnx_ir.DataType.FLOAT and not given.shape.rank():
            numbers = [each for each in pytree.tree_leaves((call.args, call.kwargs)) if type(each) in (int, float)]
            for number in (*numbers, *(1 / each for each in numbers if each)):  # a norm takes a root
                if torch.tensor(number, dtype=torch.float32).item() == given.numpy():
                    _give_constant(graph, node, 0, float(number))
                    break
