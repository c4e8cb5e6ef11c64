from hypothesis import given
from hypothesis import strategies as st

from anyworker.pool.chunking import (
    CHUNK_BYTES,
    CHUNK_ITEMS,
    CHUNK_SECONDS,
    GROWTH,
    JOBS_PER_WORKER,
    MAX_PENDING_BYTES,
    ChunkSizer,
)

worker_counts = st.integers(1, 64)
measurements = st.lists(
    st.tuples(st.integers(1, CHUNK_ITEMS), st.just(0) | st.floats(1e-9, 1e4), st.integers(1, 2**32)),
    max_size=5,
)


@given(worker_counts, measurements)
def test_a_chunk_fits_the_last_measurement_and_grows_by_steps(worker_count, measurements):
    sizer = ChunkSizer(worker_count, is_per_item=False)
    assert sizer.size == 1
    for items, seconds, size in measurements:
        before = sizer.size
        sizer.record_chunk(items, seconds, size)
        assert 1 <= sizer.size <= min(CHUNK_ITEMS, max(before, items * GROWTH))
        if sizer.size > 1:
            assert sizer.size * seconds / items <= CHUNK_SECONDS * 1.001
            assert sizer.size * size / items <= CHUNK_BYTES * 1.001
    sizer.record_overrun()
    assert sizer.size == 1


@given(worker_counts, st.booleans(), measurements)
def test_there_is_room_for_an_item_per_worker_and_never_for_too_much(worker_count, is_per_item, measurements):
    sizer = ChunkSizer(worker_count, is_per_item)
    for items, seconds, size in measurements:
        sizer.record_chunk(items, seconds, size)
        assert sizer.has_room(worker_count, 2**40)
        assert not sizer.has_room(worker_count + 1, MAX_PENDING_BYTES + 1)
        assert not sizer.has_room(worker_count + 2 + MAX_PENDING_BYTES * items // size, 0)
        if is_per_item:
            assert sizer.size == 1
            assert not sizer.has_room(worker_count * JOBS_PER_WORKER, 0)


@given(st.floats(1e-8, 1), st.integers(1, 2**22))
def test_items_of_one_cost_soon_get_the_largest_chunk_that_fits(seconds, size):
    sizer = ChunkSizer(2, is_per_item=False)
    for _ in range(4):
        sizer.record_chunk(sizer.size, sizer.size * seconds, sizer.size * size)
    assert abs(sizer.size - min(CHUNK_SECONDS / seconds, CHUNK_BYTES / size, CHUNK_ITEMS)) <= 1.001
