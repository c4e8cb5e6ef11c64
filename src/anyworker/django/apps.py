"""The app's configuration."""

from django.apps import AppConfig


class AnyworkerConfig(AppConfig):
    name = "anyworker.django"
    label = "anyworker"  # The default would be "django".
