"""Compiling, verifying and profiling on a thread of their own, so that the page goes on answering."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from workbench.units import counted, format_seconds
from workbench.workspace import Workspace


@dataclass(frozen=True)
class Outcome:
    text: str
    ok: bool = True


def _compile(workspace: Workspace, target: str) -> Outcome:
    start = time.perf_counter()
    kernels = counted(len(workspace.compile(target).graph.nodes), "kernel")
    return Outcome(f"Compiled {kernels} for {target} in {format_seconds(time.perf_counter() - start)}.")


def _verify(workspace: Workspace, target: str) -> Outcome:
    verification = workspace.verify(target=target)
    return Outcome(str(verification), verification.ok)


def _profile(workspace: Workspace, target: str) -> Outcome:
    return Outcome(workspace.profile(target=target).summary())


type Phase = tuple[str, Callable[[Workspace, str], Outcome]]
PHASES: dict[str, list[Phase]] = {
    "compile": [("Compiling", _compile)],
    "verify": [("Compiling", _compile), ("Comparing with the first version", _verify)],
    "profile": [("Compiling", _compile), ("Measuring", _profile)],
}


class Job:
    """`progressed` is called after each phase, and `failed` before it with what a phase raised."""

    def __init__(
        self,
        workspace: Workspace,
        kind: str,
        target: str,
        progressed: Callable[[], None],
        failed: Callable[[Exception], None],
    ) -> None:
        self.kind, self.version, self.phases = kind, workspace.history.current, PHASES[kind]
        self.phases_done, self.running = 0, True
        self.outcome: Outcome | None = None
        self._workspace, self._target, self._progressed, self._failed = workspace, target, progressed, failed
        self.thread = threading.Thread(target=self._run, name=f"workbench {kind}", daemon=True)

    @property
    def doing(self) -> str:
        return self.phases[self.phases_done][0]

    def _run(self) -> None:
        try:
            for number, (_, work) in enumerate(self.phases):
                if number:
                    self.phases_done = number
                    self._progressed()
                outcome = work(self._workspace, self._target)
            self.outcome = outcome
        except Exception as error:
            self._failed(error)
        finally:
            self.running = False
            self._progressed()
