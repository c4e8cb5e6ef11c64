"""Where a contestant runs: a process or a page of its own."""
