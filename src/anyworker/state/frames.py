"""The frames that a StateWorker's jobs send besides those of any job."""

from anyworker.worker.protocol import FIRST_CUSTOM_KIND

RESUMABLE = FIRST_CUSTOM_KIND  # A released query's handle, whichever job is running.
STATE = FIRST_CUSTOM_KIND + 1  # An encoded state, ahead of the outcome of the job that made it.
DIVERGED = FIRST_CUSTOM_KIND + 2  # The index of a replayed call and its description, ahead of the failure.
DIGEST = FIRST_CUSTOM_KIND + 3  # Of the result of a command that will be replayed, unless it is 0.
