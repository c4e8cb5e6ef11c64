"""The `anyworker` command."""
