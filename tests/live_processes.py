"""The worker processes that exist, as the operating system sees them."""

import contextlib
import sys

import psutil

# These outlive every pool. Forked workers share the fork server's command line but are not direct children.
SERVICES = ("resource_tracker", "spawn_main" if sys.platform == "win32" else "forkserver")


def is_service(child):
    try:
        return any(service in " ".join(child.cmdline()) for service in SERVICES)
    except psutil.NoSuchProcess:  # includes zombies, which count as leftovers until someone reaps them
        return False


def is_database(process):
    """The shared server has a process for each connection."""
    try:
        return process.name() == "postgres"
    except psutil.NoSuchProcess:
        return True


def live_workers():
    this_process = psutil.Process()
    descendants = {each for each in this_process.children(recursive=True) if not is_database(each)}
    return descendants - set(filter(is_service, this_process.children()))


def kill(worker):
    with contextlib.suppress(psutil.NoSuchProcess):
        worker.kill()
