from tests.differential.calls import submit


class Settings:
    level = 1

    def get_level(self):
        return self.level


def describe_settings(settings):
    return settings.get_level(), getattr(Settings, "extra", None), Settings.__doc__, Settings.__name__


submit(describe_settings, Settings())
Settings.level = 1.0
submit(describe_settings, Settings())
Settings.extra = "added"
submit(describe_settings, Settings())
del Settings.extra
submit(describe_settings, Settings())
Settings.get_level = lambda self: -self.level
submit(describe_settings, Settings())
Settings.__doc__ = "Changed."
submit(describe_settings, Settings())
Settings.__name__ = "Renamed"
submit(describe_settings, Settings())
