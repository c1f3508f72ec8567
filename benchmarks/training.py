"""Forward plus backward of a BERT-base encoder layer, 8 x 128: `python -m benchmarks.training [--profile]`.

Each runtime gives the layer's result and the gradients for its input and all its weights, on the same threads. They
take turns as in `benchmarks.race`. Gradients are checked against PyTorch's, on other inputs than those traced.
"""

import argparse

import numpy as np
import torch
from transformers import BertConfig
from transformers.models.bert.modeling_bert import BertLayer

import workbench as wb
from benchmarks.measuring import ALLOWED_ERROR, take_turns

SHAPE = (8, 128, 768)
PEERS = ("PyTorch eager", "torch.compile")


def under_autograd(module: torch.nn.Module, x: torch.Tensor, cotangent: torch.Tensor):
    leaves = [x, *module.parameters()]
    return lambda: torch.autograd.grad(module(x), leaves, cotangent)


def worst_error(found, expected) -> float:
    """Relative L2 error. The keys' bias is left out: a softmax ignores it, so its gradient is rounding error alone."""
    pairs = [(np.asarray(mine), np.asarray(theirs)) for mine, theirs in zip(found, expected, strict=True)]
    floor = 1e-5 * max(np.linalg.norm(theirs) for _, theirs in pairs)
    sizes = [(np.linalg.norm(mine - theirs), np.linalg.norm(theirs)) for mine, theirs in pairs]
    return max(difference / size for difference, size in sizes if size > floor)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="print the time of each of our kernels")
    parser.add_argument("--no-inductor", action="store_true", help="leave out torch.compile, which is slow to start")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    config = BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, attn_implementation="sdpa")
    layer = BertLayer(config)
    ws = wb.from_torch(layer, torch.randn(SHAPE))
    step = ws.gradient()
    change = step.optimize("cpu")
    print(f"{change}\n{change.bytes_saved / change.before.bytes:.0%} fewer bytes\n")

    x, cotangent = torch.randn(SHAPE, requires_grad=True), torch.randn(SHAPE)
    program = step.compile("cpu", threads=options.threads)
    feed = {"hidden_states": x.detach().numpy(), "output_grad": cotangent.numpy()}
    feed |= {name: weight.detach().numpy() for name, weight in layer.named_parameters()}
    calls = {
        "workbench, gradient()": lambda: list(program(feed).values())[1:],
        "workbench, to_torch()": under_autograd(ws.to_torch(threads=options.threads), x, cotangent),
        "PyTorch eager": under_autograd(layer, x, cotangent),
    }
    if not options.no_inductor:
        calls["torch.compile"] = under_autograd(torch.compile(layer), x, cotangent)
    expected = calls["PyTorch eager"]()
    errors = {name: worst_error(call(), expected) for name, call in calls.items()}
    seconds = take_turns(calls, options.rounds)

    fastest_peer = min(seconds[name] for name in PEERS if name in seconds)
    print("| Runtime | ms | Against the faster peer | Error |\n| --- | --- | --- | --- |")
    for name, own in seconds.items():
        print(f"| {name} | {1e3 * own:.3g} | {fastest_peer / own:.2f}x | {errors[name]:.0e} |")
    if options.profile:
        print(f"\n{step.profile(feed, threads=options.threads)}")
    if wrong := [name for name, error in errors.items() if not error < ALLOWED_ERROR]:
        raise SystemExit(f"error above {ALLOWED_ERROR}: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
