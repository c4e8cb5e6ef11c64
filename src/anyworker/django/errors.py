"""Django's `TaskError` needs an exception's class path. A job stores only its message and its traceback."""

import builtins
import re
import sys
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from django.tasks.base import TaskError

from anyworker import Job, errors

CLASS_NOTE_PREFIX = "Exception class: "
CLASS_NOTE_PATTERN = re.compile(rf"^[ |]*{CLASS_NOTE_PREFIX}(\S+)\n", re.MULTILINE)


class StoredTaskError(TaskError):
    @property
    def exception_class(self) -> type[BaseException]:
        """Unlike Django's, it imports nothing, as the path comes from the store."""
        path = self.exception_class_path
        module_name, _, class_name = path.rpartition(".")
        found = getattr(sys.modules.get(module_name), "__dict__", {}).get(class_name)
        if not isinstance(found, type) or not issubclass(found, BaseException):
            raise ValueError(f"{path!r} is not an exception class in a module that has been imported")
        return found


def get_class_path(error_class: type) -> str:
    return f"{error_class.__module__}.{error_class.__qualname__}"


def add_class_note(error: BaseException) -> None:
    """A note is at the end of the traceback, which is the part that survives truncation."""
    with suppress(AttributeError):  # The exception is a frozen dataclass.
        error.add_note(CLASS_NOTE_PREFIX + get_class_path(type(error)))


def read_errors(job: Job[Any]) -> list[TaskError]:
    """Only the latest errors have a traceback."""
    newest_first = zip_longest(reversed(job.errors), reversed(job.tracebacks), fillvalue="")
    return [_build_error(message, traceback) for message, traceback in newest_first][::-1]


def _build_error(message: str, traceback: str) -> TaskError:
    if paths := CLASS_NOTE_PATTERN.findall(traceback):
        return StoredTaskError(
            exception_class_path=paths[-1], traceback=CLASS_NOTE_PATTERN.sub("", traceback)
        )
    class_name = message.partition(":")[0]  # Such as WorkerLost, which no task has raised.
    found = vars(errors).get(class_name) or vars(builtins).get(class_name)
    error_class = found if isinstance(found, type) and issubclass(found, BaseException) else Exception
    return StoredTaskError(exception_class_path=get_class_path(error_class), traceback=traceback or message)
