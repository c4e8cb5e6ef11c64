"""Pools: the public faces, and what drives the scheduler for them."""
