"""Processes that check pages and put documents together, since a GPU stands idle while the engine's thread does."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from threading import Thread
from typing import Any

from specdec.errors import SpecdecError

MOST_WORKERS = 4  # a page takes one of them about 15 ms


class NoWorkers(Executor):
    """Does each task as it is given."""

    def submit(self, task: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(task(*arguments, **options))
        except Exception as error:
            future.set_exception(error)
        return future


@contextmanager
def page_workers(count: int) -> Iterator[Executor]:
    if not count:
        yield NoWorkers()
        return
    # Forked, since a new interpreter would spend seconds on imports.
    workers = ProcessPoolExecutor(min(count, MOST_WORKERS), multiprocessing.get_context("fork"), start_worker)
    try:
        workers.submit(int).result()  # the first task forks them all, which is safe only before other threads start
        yield workers
    except BrokenExecutor:
        raise SpecdecError("A worker was killed, perhaps for want of memory: run this again, and it goes on.") from None
    finally:
        workers.shutdown(cancel_futures=True)


def start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    Thread(target=end_with_parent, daemon=True).start()


def end_with_parent() -> None:
    """After a kill, a worker would wait for good, and keep the lock on `out` that it inherited."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
