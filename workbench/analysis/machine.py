"""The machine model: what estimates and schedules assume about a CPU or a GPU."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from workbench.analysis.gpu.patterns import tensor_passes
from workbench.errors import InputError
from workbench.ir import Kernel, Sizes, Symbol
from workbench.ir.graph import close_match
from workbench.ir.primitives import DOTS
from workbench.ir.types import BOOL, FLOAT64

LINE_BYTES = 64
_UNKNOWN_SIZE = 128


@dataclass(frozen=True)
class Cache:
    name: str
    bytes: int
    sets: int


@dataclass(frozen=True)
class Machine:
    """Rates are for all `cores` together; `flops_per_second` is the float32 multiply-add peak."""

    name: str
    cores: int
    vector_bytes: int
    vector_registers: int
    flops_per_second: float
    memory_bytes_per_second: float
    cache_bytes_per_second: float
    first_cache_bytes: int = 48 << 10
    core_cache_bytes: int = 1 << 20
    shared_cache_bytes: int = 32 << 20
    kernel_seconds: float = 5e-7  # handing a kernel to the threads and waiting for the last
    # The dot-product primitives that have instructions, and the time of each beside that of a multiply-add.
    dots: tuple[tuple[str, float], ...] = ()

    def dot_cost(self, kernel: Kernel) -> tuple[float, int]:
        """The time of one step of the kernel's products beside a multiply-add, and how many elements it takes."""
        used = next((node.op for node in kernel.body if node.op in DOTS), None)
        return (1.0, 1) if used is None else (dict(self.dots).get(used, 4.0 * DOTS[used].length), DOTS[used].length)

    def keeps_in_cache(self, size: int) -> bool:
        """Whether so many bytes are still in the shared cache when the next kernel wants them."""
        return size <= self.shared_cache_bytes // 2

    def peak_for(self, kernel: Kernel) -> float:
        """Flops a second, in the arithmetic of the kernel's products."""
        time, elements = self.dot_cost(kernel)
        return self.flops_per_second * elements / time

    @property
    def cycles_per_second(self) -> float:
        """Of one core, counting a cycle as the time of two vector multiply-adds."""
        return self.flops_per_second / (self.cores * self.vector_bytes)

    @property
    def caches(self) -> tuple[Cache, ...]:
        """A first level's sets span one 4 kB page, so that it needs no address translation; the others have 16 ways."""
        later = (("L2", self.core_cache_bytes), ("L3", self.shared_cache_bytes))
        first = Cache("L1", self.first_cache_bytes, 4096 // LINE_BYTES)
        return first, *(Cache(name, size, size // (16 * LINE_BYTES)) for name, size in later)

    @property
    def block_vectors(self) -> int:
        """The width of a register block: with 6 rows it takes three quarters of the registers."""
        return self.vector_registers // 8

    def on_cores(self, cores: int) -> "Machine":
        share = cores / self.cores
        rates = {name: value * min(share, 1) for name, value in vars(self).items() if name.endswith("per_second")}
        return replace(self, cores=cores, **rates)


@dataclass(frozen=True)
class Gpu(Machine):
    """`cores` are multiprocessors. The core's cache is the shared memory of a block, and the shared one is L2."""

    capability: int = 90
    clock: float = 1.75e9
    tensor_flops_per_second: float = 0.0  # in float16
    host_bytes_per_second: float = 12e9  # to and from NumPy arrays, whose memory is pageable

    @property
    def architecture(self) -> str:
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"

    @property
    def block_memory_bytes(self) -> int:
        return self.core_cache_bytes

    def peak_for(self, kernel: Kernel) -> float:
        passes = tensor_passes(kernel)
        return self.tensor_flops_per_second / passes if passes else self.flops_per_second

    @property
    def caches(self) -> tuple[Cache, ...]:
        return ()

    def on_cores(self, cores: int) -> "Machine":
        return self


def described_gpu(
    name: str, capability: int, cores: int, block_bytes: int, cache_bytes: int, memory_bytes_per_second: float
) -> Gpu:
    """From what the driver reports. The data-centre chips have faster tensor cores than others of their generation."""
    clock, lanes, tensor_lanes = {80: (1.41e9, 64, 1024), 90: (1.75e9, 128, 2048)}.get(capability, (1.7e9, 128, 512))
    return Gpu(
        name,
        cores,
        vector_bytes=16,
        vector_registers=255,
        flops_per_second=2 * lanes * cores * clock,
        memory_bytes_per_second=0.9 * memory_bytes_per_second,
        cache_bytes_per_second=28 * cores * clock,
        core_cache_bytes=block_bytes,
        shared_cache_bytes=cache_bytes,
        kernel_seconds=1.5e-6 if capability >= 90 else 3e-6,
        capability=capability,
        clock=clock,
        tensor_flops_per_second=2 * tensor_lanes * cores * clock,
    )


def lanes_for(kernel: Kernel, vector_bytes: int) -> int:
    if any(node.dtype == FLOAT64 for node in kernel.body):
        return vector_bytes // 8
    data = {node.dtype for node in kernel.body if node.op == "load" or (node.dtype != BOOL and node.integer is None)}
    small = data and all(dtype.kind in "biu" and dtype.itemsize <= 2 for dtype in data)
    elementwise = not any(stage.bound_axes for stage in kernel.stages)
    return vector_bytes // (max(dtype.itemsize for dtype in data) if small and elementwise else 4)


STOCK_MACHINES = {
    machine.name: machine
    for machine in (
        Machine("avx512-2core", 2, 64, 32, 460e9, 55e9, 140e9, dots=tuple((name, 1.0) for name in DOTS)),
        Machine(
            "avx2-8core",
            8,
            32,
            16,
            900e9,
            45e9,
            400e9,
            first_cache_bytes=32 << 10,
            core_cache_bytes=512 << 10,
            dots=(("dot_i16", 1.4),),
        ),
        Machine("neon-8core", 8, 16, 32, 400e9, 100e9, 300e9),
        described_gpu("a100", 80, 108, 163 << 10, 40 << 20, 2.04e12),
        described_gpu("l4", 89, 58, 99 << 10, 48 << 20, 0.3e12),
        described_gpu("h100", 90, 132, 227 << 10, 50 << 20, 3.35e12),
        described_gpu("h200", 90, 132, 227 << 10, 60 << 20, 4.8e12),
    )
}


def stock_machine(name: str) -> Machine:
    if name not in STOCK_MACHINES:
        known = ", ".join(STOCK_MACHINES)
        raise InputError(f"there is no stock machine {name!r} (there are {known}){close_match(name, STOCK_MACHINES)}")
    return STOCK_MACHINES[name]


@dataclass(frozen=True)
class Setting:
    """What estimates are made for: a typical value for each symbolic size, and a machine."""

    size_items: tuple[tuple[str, int], ...]
    machine: Machine

    @classmethod
    def of(cls, sizes: Sizes, machine: Machine) -> "Setting":
        return cls(tuple(sorted(sizes.items())), machine)

    @property
    def sizes(self) -> Sizes:
        return dict(self.size_items)

    def knowing(self, symbols: Iterable[Symbol]) -> "Setting":
        """With a default for each size that has no typical value, as in a graph that is lowered during a run."""
        return Setting.of({**{symbol.name: _UNKNOWN_SIZE for symbol in symbols}, **self.sizes}, self.machine)
