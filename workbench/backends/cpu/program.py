"""A graph compiled for the CPU."""

import ctypes
from collections.abc import Iterable, Sequence

from workbench.analysis.machine import Setting
from workbench.analysis.planner import schedule_for
from workbench.backends.code import heading, packaged_source
from workbench.backends.cpu.emitter import NAME, KernelCode, emit
from workbench.backends.cpu.runtime import team
from workbench.backends.cpu.segment import CpuSegment
from workbench.backends.cpu.toolchain import available_cores, toolchain
from workbench.backends.driver import DrivenProgram
from workbench.backends.program import checked_threads
from workbench.backends.segments import Segment
from workbench.errors import CompileError
from workbench.ir import Graph, Node
from workbench.ir.integers import evaluate


def _unit(codes: dict[str, KernelCode], headings: dict[str, str] | None = None) -> str:
    """A C file that defines each of these functions."""
    helpers = dict.fromkeys(helper for code in codes.values() for helper in code.helpers)
    functions = ((headings or {}).get(name, "") + code.text.replace(NAME, name) for name, code in codes.items())
    return "\n\n".join([packaged_source("cpu/prelude.h").rstrip(), *helpers, *functions]) + "\n"


class CpuProgram(DrivenProgram):
    target = "cpu"

    def __init__(self, graph: Graph, setting: Setting, threads: int | None = None) -> None:
        self.threads = available_cores() if threads is None else checked_threads(threads)
        self.tools, self.setting = toolchain(), setting
        self.users: dict[KernelCode, dict[str, Node]] = {}  # the nodes that run each function, by name
        super().__init__(graph)
        team(self.tools, self.threads)

    def compile_segments(self, graphs: Sequence[Graph]) -> Sequence[Segment]:
        setting = self.setting.knowing(symbol for graph in graphs for symbol in graph.given)
        codes = {graph: [self._code(graph, node, setting) for node in graph.nodes.values()] for graph in graphs}
        addresses = self._load(dict.fromkeys(v for each in codes.values() for code in each for v in code.variants))
        return [CpuSegment(graph, each, addresses, self.tools, self.threads) for graph, each in codes.items()]

    def _code(self, graph: Graph, node: Node, setting: Setting) -> KernelCode:
        kernel, layouts = node.kernel, graph.layouts(node)
        beyond_cache = evaluate(kernel.outputs[0].type.nbytes, setting.sizes) > setting.machine.shared_cache_bytes
        try:
            code = emit(kernel, layouts, schedule_for(kernel, layouts, setting), self.tools.vector_bytes, beyond_cache)
        except CompileError as error:
            raise CompileError(f"{node.name}: {error}") from None
        for variant in code.variants:
            self.users.setdefault(variant, {})[node.name] = node
        return code

    def _load(self, codes: Iterable[KernelCode]) -> dict[KernelCode, int]:
        keys = {code: self.tools.key(_unit({NAME: code})) for code in codes}
        by_key = {key: code for code, key in keys.items()}
        libraries = self.tools.libraries(
            {key: len(code.text) for key, code in by_key.items()},
            lambda batch: _unit({f"kernel_{key}": by_key[key] for key in batch}),
        )
        return {
            code: ctypes.cast(libraries[key][f"kernel_{key}"], ctypes.c_void_p).value or 0 for code, key in keys.items()
        }

    @property
    def source(self) -> str:
        """The generated code. That of a deferred node is there once the node has run."""
        names = {f"kernel_{number}": code for number, code in enumerate(list(self.users))}
        return _unit(names, {name: heading(list(self.users[code].values())) for name, code in names.items()})
