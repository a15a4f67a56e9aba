"""The public call in progress: one progress bar for all its jobs, and a notice if it will take long."""

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxstab._core.flags import Finding
from jaxstab._runtime.precision import computing_in

_QUIET_SECONDS = 2.0
# A job's speed is judged over this long, from its first report: compiling and starting workers come before.
_SECONDS_TO_JUDGE = 5.0
_LONG_SECONDS = 60.0


def _duration(seconds: float) -> str:
    if seconds < 5400:
        return f"{seconds / 60:.1f} minutes"
    return f"{seconds / 3600:,.1f} hours"


class Progress:
    """The progress of a call, counted in the operations that its refits declare."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bar: Any = None
        self._total = 0.0
        self._done = 0.0
        self._plan = ("This call", "")
        self._has_told = False
        self._began = time.perf_counter()
        # Within a job: reports that a fit of so many operations has ended.
        self.count_fit: Callable[[float], None] = lambda flops: None

    def expect(self, work: float, fits: int, cheaper: str) -> None:
        """Declare all the work of the call. Only the first declaration counts."""
        if not self._total:
            self._total = work
            self._plan = (f"{fits:,} fits", cheaper)

    def skip(self, work: float | None) -> None:
        """Count work that was done in one step."""
        self._done += work or 0

    @contextlib.contextmanager
    def job(self, work: float | None, steps: int, shown: bool | None) -> Iterator[Callable[[int], None]]:
        """Yields a function that reports so many more of the job's steps."""
        outer = self.count_fit
        report = (lambda *_: None) if shown is False else self._begin(work, steps, shown)
        self.count_fit = lambda flops: report("fits", flops)
        try:
            yield lambda count: report("steps", count * (work or steps) / steps)
        finally:
            self.count_fit = outer

    def _begin(self, work: float | None, steps: int, shown: bool | None) -> Callable[[str, float], None]:
        # A job that the call has not declared has the bar to itself.
        if work is None or self._done >= 0.999 * self._total:
            self._done = 0.0
            self._total = work or steps
            self._plan = ("This call", "")
        self._open_bar(shown)
        start = self._done
        counts = {"steps": 0.0, "fits": 0.0}
        first: tuple[float, float] | None = None

        def report(counter: str, amount: float) -> None:
            nonlocal first
            with self._lock:
                counts[counter] += amount
                self._done = start + min(work or steps, max(counts.values()))
                first = first or (self._done, time.perf_counter())
                self._show(self._done - first[0], time.perf_counter() - first[1])

        return report

    def _open_bar(self, shown: bool | None) -> None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        if self._bar is None and (shown or watched):
            from tqdm import tqdm

            layout = "refits: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
            self._bar = tqdm(total=1.0, delay=0 if shown else _QUIET_SECONDS, leave=False, bar_format=layout)

    def _show(self, done_in_job: float, seconds: float) -> None:
        if self._bar is not None:
            self._bar.update(min(self._done / self._total, 0.9999) - self._bar.n)
        if self._has_told or seconds < _SECONDS_TO_JUDGE or not done_in_job:
            return
        expected = time.perf_counter() - self._began + (self._total - self._done) * seconds / done_in_job
        if expected > _LONG_SECONDS:
            self._has_told = True
            what, cheaper = self._plan
            line = f"jaxstab: {what} will take about {_duration(expected)}. {cheaper}".rstrip()
            (print if self._bar is None else self._bar.write)(line, file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Call(contextlib.ExitStack):
    """One run of a public function, during which the user's variables are taken not to change."""

    def __init__(self) -> None:
        super().__init__()
        # What has been learnt of the user's code.
        self.memo: dict[Any, Any] = {}
        self.problems: Sequence[Any] = ()
        # For a result that is a bare array, and so cannot hold them.
        self.findings: tuple[Finding, ...] = ()
        self.progress = Progress()
        self.callback(self.progress.close)

    def open(self, *problems: Any) -> None:
        """Compute in these problems' precision, and on their device, until the call ends."""
        self.problems = problems
        self.enter_context(computing_in(problems[0].dtype, problems[0].device))


_current: contextvars.ContextVar[Call | None] = contextvars.ContextVar("call", default=None)


def current_call() -> Call:
    """The call in progress. Outside any, each use is a call of its own."""
    return _current.get() or Call()


@contextlib.contextmanager
def new_call() -> Iterator[Call]:
    with Call() as call:
        call.callback(_current.reset, _current.set(call))
        call.callback(call.memo.clear)
        yield call
