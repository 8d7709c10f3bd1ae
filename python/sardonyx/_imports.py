"""Makes `fork` wait for the imports that are put off until they are needed.

Python locks a module while it is being imported, and a child that another thread forks meanwhile waits for
that lock for ever. What is cheap to import is imported at the start instead.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

_changed = threading.Condition()
_importers: list[int] = []  # Threads, once for each import in progress.


@contextlib.contextmanager
def importing() -> Iterator[None]:
    with _changed:
        _importers.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _importers.remove(threading.get_ident())
            _changed.notify_all()


def _wait_for_imports() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_importers) <= {threading.get_ident()})


os.register_at_fork(
    before=_wait_for_imports, after_in_parent=_changed.release, after_in_child=_changed.release
)
