"""Importing this registers the joblib backend."""

import anyworker.joblib


def close_joblib_pool():
    """The backend keeps its workers for the next call, but a test must leave none."""
    cached, anyworker.joblib._cached_pool = anyworker.joblib._cached_pool, None
    if cached:
        cached[1].terminate().result()
