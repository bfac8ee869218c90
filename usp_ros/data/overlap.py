"""Reading and writing beside the work, a few frames deep. Codecs and files release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_DEPTH = 8


def mapped_ahead(function: Callable[[Item], Result], items: Iterable[Item], depth: int = 2) -> Iterator[Result]:
    """As `map`. Only `function` runs on other threads."""
    with ThreadPoolExecutor(depth, "ahead") as pool:
        coming: deque[Future[Result]] = deque()
        for item in items:
            coming.append(pool.submit(function, item))
            if len(coming) > depth:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()


@contextmanager
def behind(last: Callable[[], object]) -> Iterator[Callable[..., Future[Any]]]:
    """Yield a function that queues a call on one thread. A call's error is raised from a later one, or at the end.

    `last` runs there too, whatever has failed.
    """
    queued: deque[Future[Any]] = deque()

    def later(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        while queued and (len(queued) >= _DEPTH or queued[0].done()):
            queued.popleft().result()
        queued.append(pool.submit(function, *arguments))
        return queued[-1]

    with ThreadPoolExecutor(1, "behind") as pool:
        try:
            yield later
        finally:
            queued.append(pool.submit(last))
        for call in queued:
            call.result()
