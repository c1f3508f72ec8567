"""Jobs in processes of their own: all prepare at once, and then each is timed while the others wait."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

Job = Callable[[], Callable[[], Any]]  # prepares, and gives the part that must run alone

_TURN_SECONDS = 40
_CACHES = ("WORKBENCH_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


@contextmanager
def reporting(what: str, failures: list[str]) -> Iterator[None]:
    """An exception is printed and listed, and the work goes on."""
    try:
        yield
    except Exception as error:
        print(f"{what} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        failures.append(f"{what}: {type(error).__name__}: {str(error).partition('\n')[0][:200]}")


def _work(name: str, job: Job, parent: Connection, caches: str) -> None:
    start = time.perf_counter()
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # one that runs out of time shows where it was
    os.environ.update({variable: tempfile.mkdtemp(dir=caches) for variable in _CACHES})
    alone = job()
    print(f"{name} is ready after {time.perf_counter() - start:.0f} s", flush=True)
    parent.send("ready")
    parent.recv()
    parent.send(alone())
    parent.recv()  # giving back its memory would disturb the next one's turn


def run(jobs: dict[str, Job], seconds: float, failures: list[str]) -> dict[str, Any]:
    """The results of those that were ready within `seconds`, and did not fail. Each starts with empty caches."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    processes, pipes, results = {}, {}, {}

    def answer(name: str, wait: float) -> Any:
        try:
            if pipes[name].poll(max(wait, 0)):
                return pipes[name].recv()
            failures.append(f"{name}: ran out of time")
            processes[name].terminate()
        except (EOFError, ConnectionError):
            failures.append(f"{name}: its process ended")
        processes[name].join(5)
        processes[name].kill()
        return None

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        try:
            for name, job in jobs.items():
                pipes[name], theirs = context.Pipe()
                process = context.Process(target=_work, args=(name, job, theirs, caches), name=name)
                process.start()
                processes[name] = process
                theirs.close()
            for name in [name for name in jobs if answer(name, deadline - time.monotonic())]:
                with reporting(name, failures):
                    pipes[name].send("go")
                    results[name] = answer(name, _TURN_SECONDS)
        finally:
            for process in processes.values():
                process.kill()
            for process in processes.values():
                process.join()
    return {name: result for name, result in results.items() if result is not None}
