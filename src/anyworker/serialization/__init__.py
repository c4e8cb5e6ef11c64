"""Copying functions, values and errors between a caller and its workers."""
