"""Backends start workers, move frames, kill, and report deaths. They decide nothing."""
