"""What runs inside a worker, on both runtimes."""
