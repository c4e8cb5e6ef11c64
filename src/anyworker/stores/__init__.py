"""Stores keep jobs. They offer a few atomic operations, and decide nothing."""
