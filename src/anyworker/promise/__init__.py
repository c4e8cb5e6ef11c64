"""Promises, and the executors that run their callbacks."""
