"""The declared tasks of this process. A stored job can only select one of them, by its path."""

import sys
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

from django.tasks import Task
from django.utils.module_loading import autodiscover_modules

declared_tasks: dict[str, Task] = {}  # By `module_path`.


def register_task(task: Task) -> None:
    declared_tasks.setdefault(task.module_path, task)


def discover_tasks(module_names: Iterable[str]) -> None:
    """Imports `module_names`, and the module `tasks` of each installed app."""
    autodiscover_modules("tasks")
    for name in module_names:
        import_module(name)
    # A task that was declared for another backend can reach this one through `using(backend=...)`.
    # `isinstance` would evaluate lazy objects.
    for module in sys.modules.copy().values():
        if type(module) is ModuleType:
            for value in vars(module).copy().values():
                if issubclass(type(value), Task):
                    register_task(value)
