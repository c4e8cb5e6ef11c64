"""Other libraries' pools, as thin faces on `Pool`."""
