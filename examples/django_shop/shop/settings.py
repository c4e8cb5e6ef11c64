"""For a local trial only: it has no authentication and no CSRF protection."""

import os
from pathlib import Path

BASE_DIR = Path(__file__).resolve().parents[1]

DEBUG = True
SECRET_KEY = "insecure-example-key"
ROOT_URLCONF = "shop.urls"
INSTALLED_APPS = ["anyworker.django", "shop"]
TASKS = {"default": {"BACKEND": "anyworker.django.TaskBackend"}}

if "PGDATABASE" in os.environ:  # libpq reads PGHOST, PGPORT, PGUSER and PGPASSWORD itself.
    DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}}
else:
    DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "shop.db"}}
    TASKS["default"]["OPTIONS"] = {"store": f"sqlite:///{BASE_DIR / 'jobs.db'}"}
