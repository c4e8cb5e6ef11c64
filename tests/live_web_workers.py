"""The Web Workers that exist, as counted by the page in browser/module_test.html."""

import js


def live_workers():
    return set(js.liveWorkers.keys())


def kill(worker):
    js.liveWorkers.get(worker).terminate()
