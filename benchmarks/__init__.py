"""anyworker against its peers. To add rows, put a module with a `ROWS` list in `rows/`."""
