"""The C compiler, and compiled functions from the cache."""

import ctypes
import importlib.resources
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from workbench.backends import cache as disk
from workbench.errors import CompileError

# Never -ffast-math: NaN, infinity and the order of roundings are part of the result.
_FLAGS = ("-O2", "-std=gnu11", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=on")
# zig would build its own C runtime on the first link, which takes seconds. The process has one already.
_LINK_FLAGS = ("-shared", "-nostdlib", "-g0")


def available_cores() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Toolchain:
    """`macros` are the compiler's predefined ones, which tell its version and every CPU feature that it will use."""

    command: tuple[str, ...]
    macros: frozenset[str]
    identity: str

    @property
    def vector_bytes(self) -> int:
        return 64 if "__AVX512F__" in self.macros else 32 if "__AVX__" in self.macros else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.macros & {"__AVX512F__", "__aarch64__"} else 16

    def key(self, source: str) -> str:
        return disk.digest(self.identity, source)

    def build(self, source: str, keys: list[str]) -> Path:
        """Compile a library into the cache, to be found under each of the keys."""
        wide = ["-mprefer-vector-width=512"] * (self.vector_bytes == 64)
        library = _run([*self.command, *wide, *_LINK_FLAGS], source)
        return disk.publish(keys, library, ".so")

    def library(self, source: str) -> ctypes.CDLL:
        return open_library(disk.find(self.key(source)) or self.build(source, [self.key(source)]))

    def libraries(self, sizes: dict[str, int], source_of: Callable[[list[str]], str]) -> dict[str, ctypes.CDLL]:
        """The library for each key of `sizes`. Those not in the cache are compiled in one batch a core."""
        paths = {key: path for key in sizes if (path := disk.find(key))}
        batches = _balanced([key for key in sizes if key not in paths], sizes, available_cores())
        with ThreadPoolExecutor() as pool:
            for keys, path in zip(
                batches, pool.map(lambda keys: self.build(source_of(keys), keys), batches), strict=True
            ):
                paths.update(dict.fromkeys(keys, path))
        return {key: open_library(path) for key, path in paths.items()}


def _balanced(keys: Iterable[str], sizes: dict[str, int], count: int) -> list[list[str]]:
    batches: list[list[str]] = [[] for _ in range(count)]
    loads = [0] * count
    for key in sorted(keys, key=sizes.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        batches[lightest].append(key)
        loads[lightest] += sizes[key]
    return [batch for batch in batches if batch]


@cache
def open_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise CompileError(
            f"cannot load compiled code: {error}. Set WORKBENCH_CACHE to a folder that allows it."
        ) from error


def _run(command: Sequence[str], source: str) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="workbench-") as scratch:
            Path(scratch, "source.c").write_text(source)
            environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch}
            arguments = [*command, "source.c", "-o", "result"]
            done = subprocess.run(
                arguments, cwd=scratch, env=environment, capture_output=True, text=True, errors="replace"
            )
            if done.returncode:
                raise CompileError(f"{shlex.join(arguments)} failed:\n{done.stderr[:4000]}")
            return Path(scratch, "result").read_bytes()
    except OSError as error:
        raise CompileError(f"cannot run the C compiler {command[0]}: {error.strerror}") from error


def toolchain() -> Toolchain:
    """The clang in the ziglang package, or `CC`, for this CPU or for `WORKBENCH_ARCH` (a value of `-march`)."""
    return _toolchain(os.environ.get("CC", ""), os.environ.get("WORKBENCH_ARCH") or "native")


@cache
def _toolchain(compiler: str, architecture: str) -> Toolchain:
    program = shlex.split(compiler) or [str(importlib.resources.files("ziglang") / "zig"), "cc"]
    command = (*program, f"{'-mcpu' if platform.machine() == 'aarch64' else '-march'}={architecture}", *_FLAGS)
    definitions = sorted(_run([*command, "-dM", "-E"], "").decode().splitlines())
    identity = disk.digest(compiler, *command[len(program) :], *_LINK_FLAGS, *definitions)
    return Toolchain(command, frozenset(line.split()[1] for line in definitions if line), identity)
