"""The public call in progress."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

from jaxstab._core.flags import Finding
from jaxstab._runtime.precision import computing_in
from jaxstab._runtime.progress import Progress


class Call(contextlib.ExitStack):
    """One run of a public function, during which the user's variables are taken not to change."""

    def __init__(self) -> None:
        super().__init__()
        # What has been learnt of the user's code.
        self.memo: dict[Any, Any] = {}
        self.problems: Sequence[Any] = ()
        # Those of a result that is a bare array, and so cannot hold them.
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
