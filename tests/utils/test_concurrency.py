import itertools
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plate_det2 import InputError
from plate_det2.utils.concurrency import map_batch_with_errors, parallel_map, prefetch_batches


@given(st.lists(st.integers()), st.integers(1, 5))
def test_prefetch_batches_preserves_order(items, batch_size):
    assert [item for batch in prefetch_batches(items, batch_size) for item in batch] == items


def test_prefetch_batches_reads_ahead_and_defers_errors():
    second_item_requested = threading.Event()

    def iter_items():
        yield 1
        second_item_requested.set()
        raise InputError("unreadable")

    batches = prefetch_batches(iter_items(), 1)
    assert next(batches) == (1,)
    assert second_item_requested.wait(10)
    with pytest.raises(InputError, match="unreadable"):
        next(batches)


@given(st.lists(st.integers(-2, 9)))
def test_map_batch_with_errors_isolates_invalid_items(items):
    def double_items(batch):
        if any(item < 0 for item in batch):
            raise InputError("negative")
        return [2 * item for item in batch]

    actual = [
        None if isinstance(result, InputError) else result
        for result in map_batch_with_errors(double_items, items)
    ]
    assert actual == [None if item < 0 else 2 * item for item in items]


def test_parallel_map_preserves_order_and_bounds_read_ahead():
    counter = itertools.count()
    results = parallel_map(str, counter, thread_count=2)
    assert list(itertools.islice(results, 10)) == list(map(str, range(10)))
    assert next(counter) <= 14
    assert list(parallel_map(str, [1, 2, 3])) == ["1", "2", "3"]
