"""A few threads for work that gives up the GIL: long copies and image decoding."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from dcaffe.devices import allowed_cpus

Result = TypeVar("Result")

_MAX_THREADS = 16


class Workers:
    """No more threads than this process has cores. They start when first needed."""

    def __init__(self) -> None:
        self.threads = min(len(allowed_cpus()), _MAX_THREADS)
        self._pool = ThreadPoolExecutor(max(self.threads - 1, 1), thread_name_prefix="dcaffe-data")

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def map(self, job: Callable[[int], Result], count: int, threads: int) -> list[Result]:
        """Return job(0), ..., job(count - 1), using at most `threads` threads, the caller's included.

        If several jobs fail, the first one's error is raised.
        """
        threads = max(min(threads, self.threads, count), 1)

        def run_share(thread: int) -> list[Result]:
            return [job(index) for index in range(count * thread // threads, count * (thread + 1) // threads)]

        shares: list[Future[list[Result]]] = []
        try:
            for thread in range(1, threads):
                shares.append(self._pool.submit(run_share, thread))
        except RuntimeError:
            pass  # Pools close when the main thread ends, though another thread may go on training.
        try:
            results = run_share(0)
        finally:
            wait(shares)
        for thread in range(1, threads):
            results += shares[thread - 1].result() if thread <= len(shares) else run_share(thread)
        return results
