import contextvars

from tests.differential.calls import submit

LOCALE = contextvars.ContextVar("locale", default="en")
USER = contextvars.ContextVar("user")


def replace_locale(variable):
    previous = LOCALE.get()
    variable.set("fr")
    return previous, LOCALE.get(), LOCALE.name, USER.get(None)


submit(replace_locale, LOCALE)
submit(replace_locale, LOCALE)
submit(lambda: USER.get(), catch=LookupError, observe=type)  # noqa: PLW0108
