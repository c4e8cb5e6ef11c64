"""anyworker and its peers behind common faces, so that one trial serves them all."""
