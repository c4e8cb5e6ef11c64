import weakref

from tests.differential.calls import submit


class Widget:
    instances = weakref.WeakSet()  # noqa: RUF012
    by_name = weakref.WeakValueDictionary()  # noqa: RUF012

    def __init__(self, name):
        Widget.instances.add(self)
        Widget.by_name[name] = self


sizes = weakref.WeakKeyDictionary()


def describe_widget(widget):
    return widget in Widget.instances, Widget.by_name.get("a") is widget, sizes.get(widget)


submit(lambda: (len(Widget.instances), len(Widget.by_name), len(sizes)))
widget = Widget("a")
sizes[widget] = 3
submit(describe_widget, widget)
