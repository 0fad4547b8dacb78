"""Batching and bounded multithreading for long sequences of inputs."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched

from plate_det2.errors import InputError

MAX_THREAD_COUNT = 4  # Each thread can hold a decoded image.


def prefetch_batches[T](items: Iterable[T], batch_size: int) -> Iterator[Sequence[T]]:
    """Yield batches as `itertools.batched` does, while a thread produces the next batch."""
    batches = batched(items, batch_size)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(lambda: next(batches, ()))
        while batch := future.result():
            future = executor.submit(lambda: next(batches, ()))
            yield batch


def parallel_map[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int | None = None
) -> Iterator[R]:
    """Apply `function` to `items` in threads, and yield the results in input order.

    At most two results per thread are pending, so memory use does not grow with the item count.

    Args:
        function: Called once per item. An exception is raised in place of that item's result.
        items: Consumed lazily, in the caller's thread.
        thread_count: Defaults to the CPU count, up to `MAX_THREAD_COUNT`.
    """
    thread_count = thread_count or min(MAX_THREAD_COUNT, os.cpu_count() or 1)
    executor = ThreadPoolExecutor(thread_count)
    futures: deque[Future[R]] = deque()
    try:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) >= 2 * thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def map_batch_with_errors[T, R](
    batch_function: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T]
) -> list[R | InputError]:
    """Apply `batch_function` to `items`, and return one result or error per item.

    If the batch raises `InputError`, each item is processed separately, so only the invalid items
    produce errors.
    """
    try:
        return list(batch_function(items))
    except InputError as error:
        if len(items) == 1:
            return [error]
        return [map_batch_with_errors(batch_function, [item])[0] for item in items]
