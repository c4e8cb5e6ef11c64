import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux maps one copy.")


def test_four_workers_map_one_copy_even_when_many_blocks_are_open(program):
    lines = program("""
        import numpy as np
        from anyworker.backends.process import memory

        def forbid_ordinary_blocks():
            memory.MAX_OPEN_BLOCKS = 0

        def measure_mapping(array):
            yield int(array.sum())
            yield os.getpid(), array.ctypes.data
            time.sleep(60)  # So that the next job gets another worker.

        def read_pss(pid, address):
            with open(f"/proc/{pid}/smaps") as smaps:
                for name, value, *_ in (line.split() + [""] for line in smaps):
                    if not name.endswith(":"):
                        low, high = (int(each, 16) for each in name.split("-"))
                    elif name == "Pss:" and low <= address < high:
                        return int(value) * 1024

        forbid_ordinary_blocks()
        array = np.ones(2**22)
        with aw.Pool(4, initializer=forbid_ordinary_blocks) as pool:
            handle = pool.share(array)
            streams = [pool.submit_generator(measure_mapping, handle) for _ in range(4)]
            assert [next(stream) for stream in streams] == [len(array)] * 4
            print(round(sum(read_pss(*next(stream)) for stream in streams) / array.nbytes, 1))
    """).output()
    assert lines == ["1.0"]


def test_shared_values_beyond_the_descriptor_limit_are_copied_and_still_read_only(program):
    lines = program("""
        import resource
        import numpy as np

        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        with aw.Pool(1) as pool:
            handles = [pool.share(np.full(2**14 + 1, number)) for number in range(250)]
            results = pool.map(lambda array: (array[-1], array.flags.writeable), handles).result()
        print(results == [(number, False) for number in range(250)])
    """).output()
    assert lines == ["True"]
