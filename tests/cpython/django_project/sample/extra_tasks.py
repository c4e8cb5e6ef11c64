"""No other module imports this one."""

from django.tasks import task


@task
def get_answer():
    return 42
