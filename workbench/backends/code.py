"""Writing indented C, with names that are safe whatever a model calls things."""

import importlib.resources
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from workbench.ir import Node

_RESERVED = re.compile(
    r"auto|break|case|char|const|continue|default|do|double|else|enum|extern|float|for|goto|if|inline|int|long|register"
    r"|restrict|return|short|signed|sizeof|static|struct|switch|typedef|union|unsigned|void|volatile|while|bool|true"
    r"|false|asm|typeof|linux|unix|task|first_task|last_task|fault|scratch|sizes|buffers|settled|index_\w+|[A-Z_]{4,}"
    r"|prefetch_run"
    r"|u?idx|align(as|of)|(and|or|xor|not)(_eq)?|bit(and|or)|catch|char(8|16|32)_t|class|compl|concept|const(expr|eval|init)"
    r"|\w+_cast|co_(await|return|yield)|decltype|delete|explicit|export|friend|mutable|namespace|new|noexcept|nullptr"
    r"|operator|private|protected|public|requires|static_assert|template|this|thread_local|throw|try|typeid|typename"
    r"|using|virtual|wchar_t|cuda[A-Z]\w*|[A-Z]+_[A-Z0-9_]+"
    r"|(\w+_)?([fiu](8|16|32|64)|flag)(x\d+)?"
)


@cache
def packaged_source(path: str) -> str:
    """A file of C or CUDA, by its path within `backends/`, with those that it includes in their places."""
    text = importlib.resources.files(__package__).joinpath(path).read_text()
    return re.sub(r'^#include "(.+)"\n', lambda found: packaged_source(found[1]), text, flags=re.MULTILINE)


def comment(text: str) -> str:
    """`text` as one line that cannot end the comment or splice the next line into it."""
    printable = text.encode("ascii", "backslashreplace").decode()
    return (
        "/* " + re.sub(r"[^ -~]", " ", printable).replace("*/", "* /").replace("/*", "/ *").replace("??", "? ?") + " */"
    )


def heading(nodes: Sequence[Node]) -> str:
    """Comments that say which nodes a function runs."""
    first = nodes[0]
    operands = zip(first.kernel.inputs + first.kernel.outputs, first.inputs + first.outputs, strict=True)
    lines = [f"{first.label}: {first.name}", *(f"  from {origin.op} {origin.name}" for origin in first.origins)]
    lines += [f"  {buffer.name} is {value}: {buffer.type}" for buffer, value in operands]
    lines += [f"  also runs {node.name}" for node in nodes[1:]]
    return "".join(f"{comment(line)}\n" for line in lines)


class Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0
        self._taken: list[set[str]] = [set()]

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, head: str = "", tail: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        self._taken.append(set(self._taken[-1]))
        yield
        self._taken.pop()
        self._depth -= 1
        self.line("}" + tail)

    def name(self, wish: str) -> str:
        """An identifier like `wish` that hides nothing in scope."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_")[:40]
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        stem = f"my_{stem}_" if _RESERVED.fullmatch(stem) else stem
        name, number = stem, 1
        while name in self._taken[-1]:
            number += 1
            name = f"{stem}{'_' * stem[-1].isdigit()}{number}"
        self._taken[-1].add(name)
        return name

    def release(self, name: str) -> None:
        self._taken[-1].remove(name)

    def __str__(self) -> str:
        return "\n".join(self.lines)
