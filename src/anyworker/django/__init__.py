"""A backend for `django.tasks`, and the Django app that has its worker command."""

from anyworker.django.backend import TaskBackend

__all__ = ["TaskBackend"]
