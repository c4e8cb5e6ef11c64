import json
import os

SECRET_KEY = "test"
INSTALLED_APPS = ["anyworker.django", "sample"]
DATABASES = {"default": json.loads(os.environ["SAMPLE_DATABASE"])}
TASKS = {
    "default": {"BACKEND": "anyworker.django.TaskBackend", "QUEUES": ["urgent", "default"]},
    "immediate": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
}
TASKS["default"]["OPTIONS"] = json.loads(os.environ.get("SAMPLE_OPTIONS", "{}"))
