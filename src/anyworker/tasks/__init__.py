"""Typed tasks and durable workflows."""
