"""The first docstring."""

from tests.differential.calls import submit

submit(lambda: (__name__, __doc__))
__doc__ = "The second docstring."
submit(lambda: (__name__, __doc__))
