"""What all generated kernels have in common: their parameters, and what a launch needs to know."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from workbench.backends.code import Code, packaged_source
from workbench.backends.gpu.printer import CudaPrinter
from workbench.backends.printer import c_type
from workbench.ir import Int, Kernel, Scalar, Sizes, Stage, Symbol
from workbench.ir.integers import Axis, Call, evaluate, terms_of

NAME = "KERNEL_NAME"
_WARMED_BYTES = 10 << 20  # more would push out of L2 what the previous kernel needs
_NARROW_LIMIT = 1 << 30  # leaves room for the sum of two indices


def _magnitude(value: Int, sizes: Sizes, found: list[int]) -> int:
    """A bound on `abs(value)`. `found` receives those of all its parts."""
    bound = 0
    for monomial, coefficient in terms_of(value).items():
        term = abs(coefficient)
        for atom in monomial:
            if isinstance(atom, Call):
                left, right = (_magnitude(side, sizes, found) for side in (atom.left, atom.right))
                exact = 1 if getattr(atom.right, "axes", None) else max(evaluate(atom.right, sizes), 1)
                factor = {"div": left // exact + 1, "mod": right}.get(atom.kind, max(left, right))
            else:
                factor = _magnitude(atom.extent, sizes, found) if isinstance(atom, Axis) else evaluate(atom, sizes)
            term *= factor
        bound += term
    found.append(bound)
    return bound


@dataclass(frozen=True)
class KernelCode:
    """The function `NAME` takes pointers to the inputs and outputs, the values of `symbols`, and then its `extras`."""

    headers: tuple[str, ...]
    helpers: tuple[str, ...]
    text: str
    symbols: tuple[Symbol, ...]
    extras: tuple[str, ...]  # of "scratch", "fault", "node" and "phase"
    indices: frozenset[Int]
    blocks: Int
    threads: int
    cluster: int
    shared_bytes: Int
    scratch_bytes: Int
    phases: int  # launches, one after another

    @cached_property
    def _hash(self) -> int:
        return hash(self.text)

    def __hash__(self) -> int:
        return self._hash

    def needs_wide_indices(self, sizes: Sizes) -> bool:
        found = [0]
        for index in self.indices:
            _magnitude(index, sizes, found)
        return max(found) >= _NARROW_LIMIT


def unit(codes: dict[str, KernelCode], *, wide: bool = False, headings: dict[str, str] | None = None) -> str:
    """CUDA that follows `hardware.cuh`, and defines each of these functions."""
    bits = 64 if wide else 32
    headers = dict.fromkeys(header for code in codes.values() for header in code.headers)
    helpers = dict.fromkeys(helper for code in codes.values() for helper in code.helpers)
    functions = ((headings or {}).get(name, "") + code.text.replace(NAME, name) for name, code in codes.items())
    sources = (packaged_source(f"gpu/{header}").rstrip() for header in headers)
    return "\n\n".join([f"typedef i{bits} idx;\ntypedef u{bits} uidx;", *sources, *helpers, *functions]) + "\n"


class Function:
    """One kernel as one CUDA function. `constants` says which of its inputs never change."""

    headers: tuple[str, ...] = ("teams.cuh",)

    def __init__(self, kernel: Kernel, constants: Sequence[bool], vector: int = 1) -> None:
        self.kernel, self.code = kernel, Code()
        self.out = CudaPrinter(self.code, {}, vector)
        self.constants = {buffer.name for buffer, fixed in zip(kernel.inputs, constants, strict=True) if fixed}
        self.symbols = tuple(sorted(kernel.symbols, key=lambda symbol: symbol.name))
        self.extras = ["fault", "node"] * any(node.op == "checked" for node in kernel.body)
        for name in ("Team", "node", "phase"):
            self.code.name(name)
        self.names = {b.name: self.code.name(b.name) for b in kernel.inputs + kernel.outputs + kernel.locals}
        self.out.names.update({symbol: self.code.name(symbol.name) for symbol in self.symbols})

    def use(self, stages: Sequence[Stage], more_loads: Iterable[Scalar] = ()) -> None:
        """Name the flat buffers of these stages and loads."""
        self.loads = [*(load for stage in stages for load in stage.loads), *more_loads]
        buffers = [*(load.data for load in self.loads), *(store.buffer for stage in stages for store in stage.stores)]
        self.out.names.update({buffer: self.names[buffer.name] for buffer in buffers})

    def warm_constants(self) -> None:
        """But for tables, of which data picks a few rows."""
        swept = (
            load.data for load in self.loads if load.data.name in self.constants and load.index[0].integer is not None
        )
        for buffer in dict.fromkeys(swept):
            size = buffer.type.size * buffer.dtype.itemsize
            if isinstance(size, int) and 16 <= size <= _WARMED_BYTES:
                self.code.line(f"gpu::warm<{size // 16 * 16}>({self.names[buffer.name]});")

    @contextmanager
    def body(self, threads: int, resident: int, cluster: int = 1) -> Iterator[None]:
        self.threads, self.cluster, kernel = threads, cluster, self.kernel
        # The compiler may move a load through a restricted pointer to before the previous kernel has finished.
        parameters = [
            f"{'const ' * (b in kernel.inputs)}{c_type(b.dtype)} *"
            f"{'__restrict__ ' * (b.name in self.constants)}{self.names[b.name]}"
            for b in kernel.inputs + kernel.outputs
        ]
        parameters += [f"const idx {self.out.names[symbol]}" for symbol in self.symbols]
        kinds = {"scratch": "char *", "fault": "u64 *", "node": "const i64 ", "phase": "const i64 "}
        parameters += [kinds[extra] + extra for extra in self.extras]
        self.code.line(f"KERNEL({threads}, {resident}) {f'CLUSTER({cluster}) ' * (cluster > 1)}{NAME}(")
        for place, parameter in enumerate(parameters, 1):
            self.code.line(f"        {parameter}{')' if place == len(parameters) else ','}")
        with self.out.block():
            self.warm_constants()
            yield

    def finished(self, blocks: Int, shared_bytes: Int, scratch_bytes: Int = 0, phases: int = 1) -> KernelCode:
        out = self.out
        return KernelCode(
            self.headers,
            tuple(out.helpers),
            str(self.code),
            self.symbols,
            tuple(self.extras),
            frozenset(out.indices),
            blocks,
            self.threads,
            self.cluster,
            shared_bytes,
            scratch_bytes,
            phases,
        )
