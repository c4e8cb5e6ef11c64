import threading

from tests.differential.calls import submit

lock = threading.Lock()


class Store:
    lock = threading.RLock()


def acquire_locks(argument):
    with Store.lock, Store.lock:
        return lock.acquire(blocking=False), argument.locked()


submit(acquire_locks, lock)
submit(acquire_locks, lock)
