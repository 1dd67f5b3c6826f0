"""The threads on which kernels are compiled side by side."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class CompilePool(ThreadPoolExecutor):
    """Once the main thread has ended, Python's pools take no more work. A thread that outlives it does its own."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError:
            done: Future[Any] = Future()
            try:
                done.set_result(function(*args, **kwargs))
            except Exception as error:
                done.set_exception(error)
            return done
