"""RNN, GRU and LSTM: one product with the inputs of all steps, then a loop over the steps for each direction."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from workbench.errors import ModelError
from workbench.frontends.onnx.control.flow import flipped
from workbench.frontends.onnx.operators.checks import one_of, require_rank, require_shape
from workbench.frontends.onnx.registry import find_lowering, lowers
from workbench.ir.scalar import checked_count, const
from workbench.ops import Fill, Gather, Tensor, concat, pointwise, primitive, where
from workbench.ops.control import Body, Trip, loop, size_tensor

type Activation = Callable[[Tensor], Tensor]

# The names that are allowed, and which of alpha and beta each takes from the attributes' lists.
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    **dict.fromkeys(("Affine", "ScaledTanh", "HardSigmoid"), ("alpha", "beta")),
}
_NO_LONGER_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "ScaledTanh": lambda x, alpha=1.0, beta=1.0: alpha * primitive("tanh", beta * x),
}
_OPSET_OF_ACTIVATIONS = 22
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}  # for each pass


def _activation(name: str, numbers: dict[str, Iterator[float]]) -> Activation:
    known = next((each for each in _PARAMETERS if each.lower() == name.lower()), "")
    lowering = find_lowering("", known, _OPSET_OF_ACTIVATIONS)
    function: Callable[..., Any] | None = lowering.function if lowering else _NO_LONGER_OPERATORS.get(known)
    if function is None:
        raise ModelError(f"there is no activation {name!r}")
    given = {each: number for each in _PARAMETERS[known] if (number := next(numbers[each], None)) is not None}
    return partial(function, **given)


@dataclass(frozen=True)
class Cell:
    """What one step of one direction works with, inside the loop's body."""

    projected: Tensor  # this step's input times W, plus its bias: [batch, gates * hidden]
    weights: Tensor  # R, transposed
    bias: Tensor | None  # that of R
    peepholes: Tensor | None
    activations: Sequence[Activation]
    clip: float | None

    def gates(self, x: Tensor, first: int, count: int = 1) -> Tensor:
        hidden = self.weights.shape[0]
        return x.slice({-1: (first * hidden, (first + count) * hidden, 1)})

    def recur(self, state: Tensor, first: int, count: int = 1) -> Tensor:
        product = state @ self.gates(self.weights, first, count)
        return product if self.bias is None else product + self.gates(self.bias, first, count)

    def activate(self, which: int, x: Tensor) -> Tensor:
        clipped = x if self.clip is None else primitive("min", primitive("max", x, -self.clip), self.clip)
        return self.activations[which](clipped)


def _recurrent(
    advance: Callable[..., list[Tensor]],
    gates: int,
    default_activations: Sequence[str],
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None],
    initial: Sequence[Tensor | None],
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[bytes | str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Tensor]:
    x, w, r, b, lengths, peepholes = inputs
    require_rank(x, "input", 3, 3)
    require_rank(r, "R", 3, 3)
    one_of("direction", direction, _BACKWARDS)
    if layout:
        x, initial = x.transpose([1, 0, 2]), [each and each.transpose([1, 0, 2]) for each in initial]
    graph, (steps, batch, features), directions = x.graph, x.shape, _BACKWARDS[direction]
    hidden = r.shape[2] if hidden_size is None else hidden_size
    width = gates * hidden
    require_shape(w, "W", [len(directions), width, features])
    require_shape(r, "R", [len(directions), width, hidden])
    require_shape(b, "B", [len(directions), 2 * width])
    require_shape(peepholes, "P", [len(directions), 3 * hidden])
    require_shape(lengths, "sequence_lens", [batch])
    for each in initial:
        require_shape(each, "initial state", [len(directions), None, hidden])
    if lengths is not None:
        lengths = pointwise("lengths", lambda length: checked_count(length, steps), lengths)
    names = [each.decode() if isinstance(each, bytes) else each for each in activations]
    numbers = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
    functions = [_activation(name, numbers) for name in names or [*default_activations] * len(directions)]

    def run(number: int, backwards: bool) -> list[Tensor]:
        def own(tensor: Tensor) -> Tensor:
            return tensor.slice({0: (number, number + 1, 1)}).squeeze([0])

        projected = x @ own(w).T
        if b is not None:
            projected = projected + own(b).slice({0: (0, width, 1)})
        chosen = functions[number * len(default_activations) :]

        def step(body: Body, trip: Tensor, state: list[Tensor]) -> Trip:
            time = size_tensor(body.graph, steps - 1) - trip if backwards else trip
            cell = Cell(
                body.capture(projected).apply(Gather(0), time),
                own(body.capture(r)).T,
                b and own(body.capture(b)).slice({0: (width, None, 1)}),
                peepholes and own(body.capture(peepholes)),
                chosen,
                clip,
            )
            new = advance(cell, *state)
            if lengths is None:
                return Trip(new, new[:1])
            live = (time < body.capture(lengths)).unsqueeze([1])
            return Trip([where(live, *pair) for pair in zip(new, state, strict=True)], [where(live, new[0], 0)])

        zeros = Fill(const(0, x.dtype), (batch, hidden))
        start = [Tensor.of(graph, zeros) if each is None else own(each).expand([batch, hidden]) for each in initial]
        *last, history = loop(graph, steps, start, step)
        return [(flipped(history) if backwards else history).unsqueeze([1]), *(each.unsqueeze([0]) for each in last)]

    histories, *states = zip(*(run(*each) for each in enumerate(directions)), strict=True)
    y, finals = concat(histories, 1), [concat(each, 0) for each in states]
    return [y.transpose([2, 0, 1, 3]), *(each.transpose([1, 0, 2]) for each in finals)] if layout else [y, *finals]


@lowers("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    def advance(cell: Cell, h: Tensor) -> list[Tensor]:
        return [cell.activate(0, cell.projected + cell.recur(h, 0))]

    return _recurrent(advance, 1, ["Tanh"], (x, w, r, b, lengths, None), [initial_h], **attributes)


@lowers("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    def advance(cell: Cell, h: Tensor) -> list[Tensor]:
        both = cell.activate(0, cell.gates(cell.projected, 0, 2) + cell.recur(h, 0, 2))
        update, reset = cell.gates(both, 0), cell.gates(both, 1)
        remembered = reset * cell.recur(h, 2) if linear_before_reset else cell.recur(reset * h, 2)
        candidate = cell.activate(1, cell.gates(cell.projected, 2) + remembered)
        return [(1 - update) * candidate + update * h]

    return _recurrent(advance, 3, ["Sigmoid", "Tanh"], (x, w, r, b, lengths, None), [initial_h], **attributes)


@lowers("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    def advance(cell: Cell, h: Tensor, c: Tensor) -> list[Tensor]:
        summed = cell.projected + cell.recur(h, 0, 4)

        def gate(place: int, memory: Tensor) -> Tensor:
            own = cell.gates(summed, place)
            return cell.activate(0, own if cell.peepholes is None else own + cell.gates(cell.peepholes, place) * memory)

        admit = gate(0, c)
        keep = 1 - admit if input_forget else gate(2, c)
        memory = keep * c + admit * cell.activate(1, cell.gates(summed, 3))
        return [gate(1, memory) * cell.activations[2](memory), memory]

    inputs = (x, w, r, b, lengths, peepholes)
    return _recurrent(advance, 4, ["Sigmoid", "Tanh", "Tanh"], inputs, [initial_h, initial_c], **attributes)
