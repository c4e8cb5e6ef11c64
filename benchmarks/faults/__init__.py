"""The same faults, done to anyworker and to its peers."""
