"""Writes `docs/api.md` from the signatures and docstrings in the source."""

import ast
import inspect
import re
from pathlib import Path

import workbench as wb
from workbench import distributed, errors, onnx_backend, transforms
from workbench.analysis.cost import Cost, NodeCost
from workbench.analysis.diff import Diff
from workbench.backends.profile import Comparison, Profile
from workbench.backends.program import Program
from workbench.history import History, Version
from workbench.saving.exporting import Export
from workbench.saving.recipes import Recipe, Replay
from workbench.transforms.suggestions import Suggestion
from workbench.tuning.verification import Verification

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

TEMPLATE = """\
# API reference

<!-- Written by `python tests/write_docs.py`, from the signatures and docstrings. Edit those, not this. -->

After `import workbench as wb`. The transformations are in the [catalogue](catalogue.md).

| Part | Names |
| --- | --- |
{contents}

{sections}
"""


def _named(prefix, module, names):
    return {f"{prefix}.{name}": getattr(module, name) for name in names}


def _is_step(member):
    return isinstance(member, type) and issubclass(member, transforms.Transform)


def parts():
    """What each part of the page describes, by the name that a user writes."""
    results = [
        Cost, NodeCost, Diff, Suggestion, History, Version, Program, Verification, Profile, Comparison, Recipe, Replay,
        Export,
    ]  # fmt: skip
    raised = [
        each for each in vars(errors).values() if isinstance(each, type) and wb.WorkbenchError in each.__mro__[1:]
    ]
    planning = [name for name in distributed.__all__ if not _is_step(getattr(distributed, name))]
    return {
        "Starting": _named("wb", wb, ["load", "trace", "jit", "from_torch", "open", "example", "seeded"]),
        "The workspace": _named("wb", wb, ["Workspace"]),
        "Results": {each.__name__: each for each in results},
        "Within a traced function": _named("wb", wb, ["map", "reduce", "iterate", "loop"]),
        "Writing transformations": _named(
            "wb.transforms", transforms, ["Transform", "AtNode", "Keeps", "Draft", "expander"]
        ),
        "Distribution": _named("wb.distributed", distributed, planning),
        "ONNX's backend interface": _named(
            "workbench.onnx_backend", onnx_backend, ["prepare", "run_model", "run_node"]
        ),
        "Errors": _named("wb", wb, ["WorkbenchError", "TraceError"])
        | {f"wb.errors.{each.__name__}": each for each in raised},
    }


def _definition(member):
    """From the source, as annotations are written there and not as they evaluate."""
    lines, _ = inspect.getsourcelines(member)
    return next(node for node in ast.walk(ast.parse("if True:\n " + " ".join(lines))) if hasattr(node, "name"))


def _typed(text):
    """As PEP 8 spells a typed default, and without the quotes of a forward reference."""
    return re.sub(r"(: |-> )'([^']*)'", r"\1\2", re.sub(r"(?<! )=", " = ", text))


def _signature(name, function):
    decorators = [ast.unparse(each) for each in function.decorator_list]
    if any(each.endswith("property") for each in decorators):
        return _typed(f"{name}: {ast.unparse(function.returns)}")
    parameters = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(function.args))
    return _typed(f"{name}({parameters})" + f" -> {ast.unparse(function.returns)}" * (function.name != "__init__"))


def _doc(definition):
    return re.sub(
        r"^>>> .*?(?=\n\n|\Z)", r"```pycon\n\g<0>\n```", ast.get_docstring(definition) or "", flags=re.M | re.S
    )


def _attributes(initializer):
    stores = (
        node for node in ast.walk(initializer) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    )
    return [node.attr for node in stores if ast.unparse(node.value) == "self"]


def _members(definition):
    """The name, signature and description of each."""
    for node in definition.body:
        match node:
            case ast.AnnAssign(value=ast.Constant() | ast.Tuple() | ast.Attribute()):
                yield node.target.id, _typed(ast.unparse(node)), ""
            case ast.AnnAssign():
                yield node.target.id, _typed(f"{node.target.id}: {ast.unparse(node.annotation)}"), ""
            case ast.Assign(targets=[ast.Name(name)]):
                yield name, name, ""
            case ast.FunctionDef("__init__"):
                yield from ((name, name, "") for name in _attributes(node))
            case ast.FunctionDef(name):
                yield (
                    name,
                    _signature(name, node),
                    " ".join((ast.get_docstring(node) or "").partition(">>>")[0].split()),
                )


def _member_lines(kind, described):
    """With those that it inherits, unless the page describes that base too."""
    lines = {}
    for owner in kind.__mro__:
        if owner is kind or (owner.__module__.startswith("workbench.") and owner not in described):
            for name, signature, doc in _members(_definition(owner)):
                lines.setdefault(name, f"- `{signature}`" + f": {doc}" * bool(doc))
    return [line for name, line in lines.items() if name == "__call__" or not name.startswith("_")]


def _entry(name, member, described):
    definition = _definition(member)
    if isinstance(definition, ast.FunctionDef):
        return [f"### {name}", f"`{_signature(name, definition)}`", _doc(definition)]
    # A result has no name to be called by.
    calls = [
        f"`{_signature(name, node)}`"
        for node in definition.body
        if getattr(node, "name", "") == "__init__" and "." in name
    ]
    return [f"### {name}", *calls, _doc(definition), "\n".join(_member_lines(member, described))]


def page():
    contents, blocks = [], []
    described = [member for members in parts().values() for member in members.values()]
    for title, members in parts().items():
        links = (f"[{name.rpartition('.')[2]}](#{name.replace('.', '').lower()})" for name in members)
        contents.append(f"| {title} | {', '.join(links)} |")
        blocks += [
            f"## {title}",
            *(block for name, member in members.items() for block in _entry(name, member, described)),
        ]
    return TEMPLATE.format(contents="\n".join(contents), sections="\n\n".join(filter(None, blocks)))
