from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from anyworker.worker.protocol import ATTACHED, HEADER, FrameReader

frames = st.lists(st.tuples(st.integers(0, ATTACHED - 1), st.binary(max_size=60), st.booleans()), max_size=6)


@given(frames, st.lists(st.integers(0, 300)) | st.just(range(500)))
def test_a_stream_cut_anywhere_gives_each_frame_as_soon_as_it_is_whole(frames, cuts):
    reader, stream, ends = FrameReader(), b"", []
    for delivery_id, (kind, body, attached) in enumerate(frames):
        if attached:
            reader.attachments.append(memoryview(body))
            stream += HEADER.pack(kind | ATTACHED, 0, delivery_id, 0.5)
        else:
            stream += HEADER.pack(kind, len(body), delivery_id, 0.5) + body
        ends.append(len(stream))
    expected = [(kind, body, delivery_id, 0.5) for delivery_id, (kind, body, _) in enumerate(frames)]
    read = []
    for start, stop in pairwise(sorted([0, *cuts, len(stream)])):
        read += reader.feed(stream[start:stop])
        assert read == expected[: sum(end <= stop for end in ends)]
    assert not reader.attachments
