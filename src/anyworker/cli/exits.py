"""Exit codes, and the error that ends a command with one."""

JOB_ERROR, BAD_INPUT, UNAVAILABLE = 1, 2, 3
INTERRUPTED, CLOSED_PIPE = 130, 141  # What a shell reports for SIGINT and SIGPIPE.

HELP = """\
exit codes:
  0    success
  1    a job has failed, is unknown, or cannot be retried or signalled
  2    bad arguments or input, or an app that cannot be loaded
  3    the store, port, output or an extra is unavailable, or a token is refused
  130  Ctrl-C, except for serve and worker, which shut down gracefully
  141  standard output is a closed pipe
"""


class CommandError(Exception):
    def __init__(self, message: str, exit_code: int = BAD_INPUT) -> None:
        super().__init__(message)
        self.exit_code = exit_code
