"""Workers as processes, for CPython."""
