import functools

from tests.differential.calls import submit

factor = 2


class Report:
    @functools.cached_property
    def total(self):
        return 10 * factor


report = Report()
submit(lambda: report.total)
factor = 3
submit(lambda: report.total)
report.total  # noqa: B018
factor = 4
submit(lambda: (report.total, Report().total))
