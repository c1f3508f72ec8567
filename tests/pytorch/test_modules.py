"""Modules in and out, against PyTorch's own results and autograd."""

import copy

import numpy as np
import pytest

import workbench as wb
from support import MACHINE, normal, onnx_model, relative_error
from workbench.distributed import ByBatch, Ranks, measure, predict
from workbench.pytorch import compile_backend

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn, functional = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


class Calls(nn.Module):
    """A function of some layers and of the arguments."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *x):
        return self.function(self, *x)


def close(found, expected, tolerance=2e-5):
    found, expected = (np.asarray(each.detach() if hasattr(each, "detach") else each) for each in (found, expected))
    assert found.shape == expected.shape
    # The gradient of a bias before a softmax or a normalisation is rounding error alone.
    assert relative_error(found, expected) < tolerance or np.abs(found - expected).max() < tolerance


def assert_gradients_match_autograd(module, inputs, ws):
    """Through `gradient`, before and after `optimize`, and through `to_torch`."""
    names = [name for name in ws.graph.inputs if name not in ws.graph.defaults]
    inputs = [each.clone().requires_grad_(each.is_floating_point()) for each in inputs]
    leaves = {name: each for name, each in zip(names, inputs, strict=True) if each.requires_grad}
    result = module(*inputs)
    cotangent = torch.randn_like(result) if result.ndim else torch.ones(())
    wrt = leaves | dict(module.named_parameters())
    expected = dict(zip(wrt, torch.autograd.grad(result, list(wrt.values()), cotangent), strict=True))

    backward = ws.gradient("output", list(wrt))
    feed = dict(zip(names, inputs, strict=True)) | ({"output_grad": cotangent} if result.ndim else {})
    plain = backward.compile("reference")(feed)
    backward.optimize("cpu")
    for found in (plain, backward.compile("cpu", threads=1)(feed)):
        close(found["output"], result)
        for name, gradient in expected.items():
            close(found[f"{name}_grad"], gradient)

    ours = ws.to_torch()
    wrt = leaves | dict(ours.named_parameters())
    assert list(wrt) == list(expected)
    for name, gradient in zip(wrt, torch.autograd.grad(ours(*inputs), list(wrt.values()), cotangent), strict=True):
        close(gradient, expected[name])
    return ours


def test_encoder_layer_with_padding_and_dynamic_sizes():
    layer = nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", 1e-12, batch_first=True)
    module = Calls(lambda self, x, padding: self.layer(x, src_key_padding_mask=padding), layer=layer)

    def inputs(batch, length):
        return torch.randn(batch, length, 32), torch.arange(length) >= torch.randint(2, length, (batch, 1))

    sizes = {0: "batch", 1: "length"}
    ws = wb.from_torch(module, inputs(2, 7), dynamic={"x.0": sizes, "x.1": sizes}, machine=MACHINE)
    assert ws.sizes == {"batch": 2, "length": 7}
    assert ("layer", "linear1") in {origin.scope for node in ws.graph.nodes.values() for origin in node.origins}
    assert_gradients_match_autograd(module, inputs(3, 19), ws)


def test_convolution_block_with_batch_norm_in_training_mode():
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 4, 3, padding=1, groups=2),
    )  # fmt: skip
    nn.init.normal_(module[1].weight)
    ws = wb.from_torch(module, torch.randn(1, 3, 13, 12), dynamic={"input": {0: "batch"}}, machine=MACHINE)
    ours = assert_gradients_match_autograd(module, [torch.randn(4, 3, 13, 12) + 1], ws)
    assert ours.state_dict().keys() == module.state_dict().keys()
    for name, expected in module.state_dict().items():
        close(ours.state_dict()[name], expected)
    with pytest.raises(wb.WorkbenchError, match="traced in training mode"):
        ours.eval()(torch.randn(4, 3, 13, 12))


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: functional.dropout(x, 0.5, self.training),
        lambda self, x: x * (2 if self.training else 3),
        lambda self, x: x + (self.first.bias if self.training else self.second.bias),
    ],
)
def test_a_module_that_reads_its_own_mode_refuses_the_other(function):
    module, x = Calls(function, first=nn.Linear(3, 3), second=nn.Linear(3, 3)).eval(), torch.zeros(3)
    with pytest.raises(wb.WorkbenchError, match="traced in evaluation mode"):
        wb.from_torch(module, x, machine=MACHINE).to_torch().train()(x)


def test_a_module_whose_mode_changes_nothing_runs_in_both():
    module, x = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True), torch.randn(1, 3, 4)
    ours = wb.from_torch(module, x, machine=MACHINE).to_torch()
    with torch.no_grad():
        close(ours.eval()(x), module.eval()(x))


def test_an_unused_output_adds_nothing_to_the_gradients():
    module = Calls(lambda self, x: (2 * x, self.head(x.sqrt())), head=nn.Linear(3, 3))
    x = torch.tensor([0.0, 1.0, 4.0], requires_grad=True)
    ours = wb.from_torch(module, x, machine=MACHINE).to_torch()
    ours(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
    assert ours.head.weight.grad is None


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_writes_that_autograd_does_not_see():
    def function(self, x):
        scaled, rounded, cut, summed, rectified = (self.layer(x * k) for k in range(1, 6))
        with torch.no_grad():
            scaled.mul_(3)
            self.mean.lerp_(x.mean(0), 0.5)
        rounded.data.round_()
        cut.detach_()
        summed, rectified = summed.detach(), rectified.detach()
        summed += x
        summed *= x
        functional.relu(rectified, inplace=True)
        return x * torch.stack([scaled, rounded, cut, summed, rectified, x - self.mean, torch.tensor(x)])

    module = Calls(function, layer=nn.Linear(3, 3), mean=nn.Buffer(torch.zeros(3)))
    x = torch.randn(2, 3)
    assert_gradients_match_autograd(module, [x], wb.from_torch(module, x, machine=MACHINE))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: self.layer.bias.data.mul_(2) + x, "writes to a parameter"),
        (lambda self, x: setattr(y := self.layer(x), "data", x) or y, "assigns to a tensor's .data"),
        (lambda self, x: ((y := self.layer(x)), y.register_hook(torch.neg))[0], "a hook on a tensor"),
    ],
)
def test_what_would_train_otherwise_is_refused(function, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.from_torch(Calls(function, layer=nn.Linear(3, 3)), torch.randn(3), machine=MACHINE)


def test_cross_entropy_with_smoothing_or_probabilities():
    weight, labels, soft = torch.rand(5), torch.tensor([[1, 4], [2, 0], [3, 2]]), torch.rand(3, 5, 2).softmax(1)

    def losses(self, x):
        loss = functional.cross_entropy
        return torch.stack(
            [
                loss(x, labels, label_smoothing=0.1),
                loss(x, labels, weight, ignore_index=2, label_smoothing=0.3),
                loss(x, labels, weight, ignore_index=2, reduction="none", label_smoothing=0.3)[1, 1],
                loss(x[0, :, 0], labels[0, 0], label_smoothing=0.2),
                loss(x, soft, weight, label_smoothing=0.2),
                loss(x, soft, reduction="sum"),
            ]
        )

    module, x = Calls(losses), torch.randn(3, 5, 2)
    assert_gradients_match_autograd(module, [x], wb.from_torch(module, x, machine=MACHINE))


@pytest.mark.parametrize("mode", ["mean", "max", "sum"])
def test_bags_of_embeddings(mode):
    def bags(self, tokens, offsets):
        scales = tokens.flatten() / 3 if mode == "sum" else None
        ragged = [each(tokens.flatten(), offsets, scales) for each in (self.padded, self.closed)]
        return torch.cat([self.padded(tokens), *ragged])

    padded = nn.EmbeddingBag(6, 3, mode=mode, padding_idx=-2)
    module = Calls(bags, padded=padded, closed=nn.EmbeddingBag(6, 3, mode=mode, include_last_offset=True))
    examples = torch.ones(2, 3, dtype=torch.int64), torch.tensor([0, 2, 6])
    ws = wb.from_torch(module, examples, dynamic={"x.0": {0: "rows"}, "x.1": {0: "bags"}}, machine=MACHINE)
    inputs = [torch.tensor([[0, 4, 5], [4, 4, 4], [1, 1, 2]]), torch.tensor([0, 3, 3, 6, 9])]
    assert_gradients_match_autograd(module, inputs, ws)


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda x: functional.avg_pool2d(x[None], 2, divisor_override=3), "divisor_override=3"),
        (lambda x: x.clone().scatter_reduce_(1, x.argsort() // 2, x, "mean"), "reduce='mean'"),
        (lambda x: x.norm(keepdim=True), "keepdim=True"),
        (lambda x: torch.linalg.norm(x[0], 1, keepdim=True), "keepdim=True"),
        (lambda x: torch.batch_norm(x, None, None, x[0], x[1], True, 0.1, 1e-5, False), "training=True"),
        (lambda x: x.multinomial(2), "replacement=False"),
    ],
)
def test_an_argument_that_the_exporter_ignores_is_refused(function, argument):
    with pytest.raises(wb.WorkbenchError, match=f"would ignore {argument}"):
        wb.from_torch(Calls(lambda self, x: function(x)), torch.rand(4, 4), machine=MACHINE)


def test_a_running_logsumexp_keeps_what_comes_before_a_large_value():
    module = Calls(lambda self, x: x.logcumsumexp(0) + torch.logcumsumexp(x, dim=-1))
    x = torch.tensor([[-1.0, 1, 200, -3], [300, 2, 0, 1]])
    assert_gradients_match_autograd(module, [x], wb.from_torch(module, x, machine=MACHINE))


def test_an_import_that_differs_from_the_module_is_not_used():
    def function(self, x):
        return x + 1 if torch.compiler.is_exporting() else x + 2

    module, x = Calls(function), torch.zeros(3)
    with pytest.raises(wb.WorkbenchError, match=r"'output' is 1 at \[0\], not 2"):
        wb.from_torch(module, x, machine=MACHINE)
    assert wb.from_torch(module, x, machine=MACHINE, check=False).graph.nodes


def test_torch_compile_leaves_a_wrong_import_to_pytorch():
    """Called as an operator, `logcumsumexp` reaches the exporter as it is."""
    x = torch.tensor([-1.0, 1, 200])
    compiled = torch.compile(lambda x: torch.ops.aten.logcumsumexp(x, 0), backend=compile_backend)
    with pytest.warns(RuntimeWarning, match="other results"):
        torch.testing.assert_close(compiled(x), x.logcumsumexp(0))


def test_only_what_is_written_to_counts_as_updated():
    def function(self, x, y):
        y.mul_(2)
        self.count = self.count + 1
        self.total.add_(x.sum().detach())
        return torch.hstack([x, x * self.table.type_as(x)])

    buffers = {name: nn.Buffer(torch.rand(3)) for name in ("count", "table", "total")}
    module, x = Calls(function, **buffers), torch.randn(2, 3, requires_grad=True)
    ws = wb.from_torch(module, (x, torch.ones(2)), machine=MACHINE)
    assert ws.graph.outputs == ("output", "x.1_updated", "count_updated", "total_updated")
    ours = ws.to_torch()
    # The backward pass of exp needs its result, which a needless write would spoil.
    close(*(torch.autograd.grad(each(x.exp(), torch.ones(2)).sum(), x)[0] for each in (ours, module)))
    close(ours.count, module.count)
    close(ours.total, module.total)


def test_losses_of_each_sample_with_a_dynamic_batch():
    def losses(self, x, labels):
        each = functional.cross_entropy(x, labels, reduction="none")
        picked = functional.nll_loss(x, labels, torch.arange(5.0), ignore_index=1, reduction="none")
        return each.sum() * picked + picked.sum() + functional.cross_entropy(x, labels, label_smoothing=0.1)

    module, x, labels = Calls(losses), torch.randn(4, 5), torch.tensor([4, 1, 0, 2])
    ws = wb.from_torch(module, (x[:3], labels[:3]), dynamic={"x.0": {0: "n"}, "x.1": {0: "n"}}, machine=MACHINE)
    assert_gradients_match_autograd(module, [x, labels], ws)


def test_attention_with_a_trained_bias_or_a_query_that_sees_no_key():
    def function(self, x, padding):
        heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
        plain = functional.scaled_dot_product_attention(heads, heads, heads, ~padding[:, None, None])
        biased = functional.scaled_dot_product_attention(heads, heads, plain, attn_mask=self.bias)
        layered = self.layer(x, x, x, key_padding_mask=padding, need_weights=False)[0]
        return plain.flatten() + layered.flatten() + biased.transpose(1, 2).contiguous().view(-1)

    layer, bias = nn.MultiheadAttention(8, 2, batch_first=True), nn.Parameter(torch.randn(1, 2, 3, 3))
    module, examples = Calls(function, bias=bias, layer=layer), (torch.randn(1, 3, 8), torch.zeros(1, 3, dtype=bool))
    ws = wb.from_torch(module, examples, dynamic={"x.0": {0: "batch"}, "x.1": {0: "batch"}}, machine=MACHINE)
    padding = torch.tensor([[False, False, True], [True, True, True]])
    assert_gradients_match_autograd(module, [torch.randn(2, 3, 8), padding], ws)


def test_tied_embedding_with_padding_and_cross_entropy():
    table, head = nn.Embedding(11, 8, padding_idx=0), nn.Linear(8, 11)
    head.weight = table.weight

    def loss(self, tokens, labels):
        return functional.cross_entropy(self.head(self.table(tokens)).flatten(0, 1), labels.flatten())

    module, (tokens, labels) = Calls(loss, table=table, head=head), torch.randint(0, 11, (2, 4, 9))
    tokens[0, :3], labels[1, :4] = 0, -100
    assert_gradients_match_autograd(module, [tokens, labels], wb.from_torch(module, (tokens, labels), machine=MACHINE))


@pytest.mark.slow
def test_detach_and_no_grad_stop_the_gradient_even_after_fusion():
    def function(self, x):
        y = self.linear(x)
        with torch.no_grad():
            scale = y.abs().mean()
        return (y.round() - y).detach() + y * scale + y.data * y

    module, x = Calls(function, linear=nn.Linear(4, 3)), torch.randn(5, 4)
    ws = wb.from_torch(module, x, machine=MACHINE)
    assert_gradients_match_autograd(module, [x], ws)
    ws.optimize("cpu")
    assert_gradients_match_autograd(module, [x], ws)


@pytest.mark.slow
def test_activations_at_zero_and_far_from_it():
    functions = [torch.sigmoid, torch.tanh, torch.relu, torch.abs, functional.softplus, functional.silu]
    functions += [functional.gelu, functional.elu, functional.mish]
    module = Calls(lambda self, x: torch.stack([function(x) for function in functions]))
    x = torch.tensor([-200.0, -30.0, -1.0, 0.0, 1.0, 30.0, 200.0])
    assert_gradients_match_autograd(module, [x], wb.from_torch(module, x, machine=MACHINE))


def classifier():
    return nn.Sequential(nn.Linear(6, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 3))


def loss_curve(model, parameters, steps=50, batch=lambda step: 40):
    optimizer, generator, losses = torch.optim.Adam(parameters, 1e-2), torch.Generator().manual_seed(1), []
    for step in range(steps):
        x = torch.randn(batch(step), 6, generator=generator)
        loss = functional.cross_entropy(model(x), x[:, :3].argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


def test_training_follows_the_loss_curve_of_pytorch():
    module = classifier()
    ours = wb.from_torch(module, torch.randn(40, 6), machine=MACHINE).to_torch()
    untrained = copy.deepcopy(ours)
    found, expected = loss_curve(ours, ours.parameters()), loss_curve(module, module.parameters())
    assert expected[-1] < expected[0] / 3
    np.testing.assert_allclose(found, expected, rtol=1e-3)
    x = torch.randn(40, 6)
    with torch.no_grad():
        close(ours(x), module(x), 1e-3)
        assert relative_error(untrained(x), module(x)) > 0.5


@pytest.mark.slow
def test_torch_compile_trains_and_updates_running_statistics():
    module = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    twin = copy.deepcopy(module)
    compiled = torch.compile(twin, backend="workbench", fullgraph=True)
    found, expected = (
        loss_curve(model, model.parameters(), 10, lambda step: 20 + step) for model in (compiled, module)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    for name, tensor in module.state_dict().items():
        close(twin.state_dict()[name], tensor, 1e-4)
    x = torch.randn(5, 6)
    assert "_Step" in type(compiled(x).grad_fn).__name__
    with torch.no_grad():
        close(compiled.eval()(x), twin(x))


def test_writes_through_views_across_a_graph_break():
    def function(x, y):
        row, scaled = y[0], x * 2
        flat = scaled.view(-1)
        torch._dynamo.graph_break()
        row.add_(5)
        flat.mul_(3)
        return scaled * y

    x, y = torch.randn(2, 3, 4).unbind()
    ours, theirs = y.clone(), y.clone()
    with pytest.warns(RuntimeWarning, match="returns a view|overlaps another"):
        close(torch.compile(function, backend="workbench")(x, ours), function(x, theirs))
    close(ours, theirs)

    module = wb.from_torch(Calls(lambda self, a, b: a.mul_(2) + b), (x, y), machine=MACHINE).to_torch()
    expected = 2 * x + y
    close(module(x, y), expected)  # one storage, but no element in common
    with pytest.raises(wb.WorkbenchError, match=r"writes to 'x\.0', which overlaps 'x\.1'"):
        module(y, y.view(3, 4))


@pytest.mark.filterwarnings("error:workbench leaves")
def test_a_buffer_that_counts_in_place_stays_itself():
    def function(self, x):
        self.steps += 1
        return x * self.steps

    module = Calls(function, steps=nn.Buffer(torch.zeros(())))
    steps, compiled = module.steps, torch.compile(module, backend="workbench")
    assert [compiled(torch.ones(2))[0].item() for _ in range(2)] == [1, 2]
    assert module.steps is steps


@pytest.mark.filterwarnings("error:workbench leaves")
def test_sizes_and_strides_cross_a_graph_break():
    def function(x):
        count, turned = 2 * x.shape[0], x.exp().permute(2, 0, 1)
        torch._dynamo.graph_break()
        return turned.permute(1, 2, 0).view(-1)[1:count].sum()

    compiled = torch.compile(function, backend="workbench", dynamic=True)
    for rows in (5, 7):
        x = torch.randn(rows, 3, 4, requires_grad=True)
        close(*(torch.autograd.grad(each(x), x)[0] for each in (compiled, function)))


def test_dropout_draws_a_new_mask_each_step_and_uses_it_in_both_passes():
    def function(self, x):
        attended = functional.scaled_dot_product_attention(*[torch.ones(1, 1, 16, 2)] * 3, dropout_p=0.5)
        return functional.dropout(x, 0.25), attended

    x = torch.ones(4000, requires_grad=True)
    ours = wb.from_torch(Calls(function), x, machine=MACHINE).to_torch()
    (first, attended), (second, _) = ours(x), ours(x)
    assert not torch.equal(first, second) and attended.std() > 0.05
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    close(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(5)
    again = ours(x)[0]
    torch.manual_seed(5)
    assert torch.equal(again, ours(x)[0])


def test_nested_arguments_and_results_survive_saving(tmp_path):
    class Nested(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.unused = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(2))

        def forward(self, pair, power=1, *, total):
            total += pair[1]
            return {"scaled": (pair[0] * self.weight) ** power, "more": [pair[1].argmax(), None]}

    module, pair = Nested(), (torch.randn(3), torch.randn(3))
    wb.from_torch(module, {"pair": pair, "power": 2, "total": torch.zeros(3)}, machine=MACHINE).save(
        tmp_path / "m.wbench"
    )
    ours, total = wb.Workspace.open(tmp_path / "m.wbench").to_torch(), torch.ones(3)
    found, expected = ours(pair, 2, total=total), module(pair, 2, total=torch.ones(3))
    close(found["scaled"], expected["scaled"])
    close(total, 1 + pair[1])
    assert found["more"] == expected["more"]
    found["scaled"].sum().backward()
    assert ours.unused.grad is None and ours.weight.grad is not None
    with pytest.raises(wb.WorkbenchError, match="'power' is unlike 2"):
        ours(pair, 3, total=total)


def test_the_weights_of_an_onnx_model_can_be_trained():
    weights = {"w": normal(4, 3), "b": normal(3)}
    text = "m (float[n, 4] x) => (float[n, 3] y) { p = MatMul(x, w)  s = Add(p, b)  y = Tanh(s) }"
    ws = wb.load(onnx_model(text, **weights), machine=MACHINE)
    ws.optimize("cpu")
    ours, x = ws.to_torch(), torch.randn(5, 4)
    w, b = (torch.tensor(each, requires_grad=True) for each in weights.values())
    ours(x).square().sum().backward()
    torch.tanh(x @ w + b).square().sum().backward()
    close(ours.w.grad, w.grad)
    close(ours.b.grad, b.grad)

    result = ours(x.requires_grad_())
    with torch.no_grad():
        ours.w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_frozen_weights_are_constants():
    module, x = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3)).eval(), torch.randn(2, 2, 5)
    ws = wb.from_torch(module, x, frozen=True, machine=MACHINE)
    ws.optimize("cpu")
    assert ws.graph.inputs == ("input",)
    close(ws.compile(threads=1)({"input": x})["output"], module(x))


def test_sizes_that_would_take_another_branch_are_refused():
    module = Calls(lambda self, x: x * 2 if x.shape[1] % 2 == 0 and x.shape[1] > 3 else x)
    ours = wb.from_torch(module, torch.ones(2, 6), dynamic={"x.0": {1: "n"}}, machine=MACHINE).to_torch()
    close(ours(torch.ones(2, 4)), module(torch.ones(2, 4)))
    for columns in (2, 7):
        with pytest.raises(wb.WorkbenchError, match=r"test_modules\.py:\d+ takes another branch"):
            ours(torch.ones(2, columns))


@pytest.mark.slow
def test_a_recurrent_layer():
    module, x = Calls(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(4, 5, batch_first=True)), torch.randn(2, 6, 4)
    assert_gradients_match_autograd(module, [x], wb.from_torch(module, x, machine=MACHINE))


@pytest.mark.slow
def test_a_step_sharded_by_batch_on_two_ranks_gives_the_same_gradients():
    pytest.importorskip("mpi4py")
    module = Calls(lambda self, x, labels: functional.cross_entropy(self.net(x), labels), net=classifier())
    x, labels, batch = torch.randn(41, 6), torch.randint(0, 3, (41,)), {0: "batch"}
    ws = wb.from_torch(module, (x, labels), dynamic={"x.0": batch, "x.1": batch}, machine=MACHINE)
    step = ws.gradient(wrt=[name for name, _ in module.named_parameters()])
    step.apply(ByBatch(2))
    optimizer = torch.optim.SGD(module.parameters(), 0.5)
    with Ranks(2) as ranks:
        program = step.compile("mpi", threads=1, on=ranks)
        for _ in range(2):
            optimizer.zero_grad()
            (loss := module(x, labels)).backward()
            found = program(feed := {"x.0": x, "x.1": labels, **dict(module.named_parameters())})
            close(found["output"], loss)
            for name, weight in module.named_parameters():
                close(found[f"{name}_grad"], weight.grad)
            optimizer.step()
        assert measure(program, feed).traffic.matrix[0, 1] >= x[21:].nbytes
    assert predict(step).traffic.matrix[1, 0] >= sum(weight.nbytes for weight in module.parameters())


def test_refusals():
    class Sign(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sign())
        backward = staticmethod(lambda ctx, g: g)

    x = torch.randn(3, 6)
    for module, arguments, message in [
        (Calls(lambda self, x: Sign.apply(x)), {}, "custom torch.autograd.Function"),
        (Calls(lambda self, x: x if x.sum() > 0 else -x), {}, "PyTorch cannot export the module"),
        (classifier(), {"dynamic": {"inputs": {0: "n"}}}, "did you mean 'input'"),
        (classifier(), {"dynamic": {"input": {2: "n"}}}, "has 2 dimensions"),
        (classifier(), {"dynamic": {"input": {1: "n"}}}, "PyTorch cannot export the module"),
        (torch.relu, {}, "expected a torch.nn.Module"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.from_torch(module, x, **arguments)
    compiled = torch.compile(lambda x: Sign.apply(x) * 2, backend="workbench")
    with pytest.raises(wb.WorkbenchError, match=r"custom torch\.autograd\.Function"):
        compiled(x.requires_grad_())
