import psutil
from processes import wait_for_end

# Python warns of any fork in a process that has threads.
FLAGS = ("-X", "dev", "-W", "error", "-W", "ignore:This process:DeprecationWarning")


def test_a_pool_made_before_a_fork_works_on_both_sides(program):
    lines = program(
        """
        pool = aw.Pool(1)
        table = pool.share([1, 2])
        worker = pool.submit(os.getpid).result()
        under_way = pool.submit(time.sleep, 0.1).then(lambda _: print("the parent's callback"))
        if not os.fork():
            assert pool.submit(os.getpid).result() != worker
            assert pool.submit(sum, table).result() == 3
            pool.map(abs, range(100)).then(sum).then(lambda total: print(total))
            sys.exit()
        assert os.wait()[1] == 0
        assert pool.submit(os.getpid).result() == worker
    """,
        flags=FLAGS,
    ).output()
    assert sorted(lines) == ["4950", "the parent's callback"]


def test_children_forked_while_workers_start_hold_nothing_up(program):
    running = program(
        """
        pool = aw.Pool(2)
        started, children = pool.start(), []
        for _ in range(10):
            if not (child := os.fork()):
                time.sleep(60)
                os._exit(0)
            children.append(child)
        started.result(20)
        print(*children)
        time.sleep(60)
    """,
        flags=FLAGS,
    )
    children = {psutil.Process(int(pid)) for pid in running.line().split()}
    server_and_workers = set(running.descendants()) - children
    running.process.kill()
    wait_for_end(server_and_workers)
