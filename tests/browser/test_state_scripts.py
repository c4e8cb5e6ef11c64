"""`StateWorker.create` in a page: a script at a URL, and packages for the workers alone."""

SERVED_FILES = {
    "tides.py": """
def add(self, height):
    self.state.heights = [*getattr(self.state, "heights", []), height]

def mean(self):
    import numpy
    return float(numpy.mean(self.state.heights))

def die(self):
    import os
    os._exit(1)

commands = {"add": add}
queries = {"heights": lambda self: self.state.heights, "mean": mean, "die": die}
""",
}


def test_a_script_is_found_relative_to_the_page(caller):
    heights, (_, missing) = caller.run("""
        js.history.pushState(None, "", "deeper/page.html")
        try:
            creating = aw.StateWorker.create("../tides.py?v=2", max_workers=1)
            missing = await error_of(aw.StateWorker.create("tides.py"))
        finally:
            js.history.replaceState(None, "", "../caller.html")
        async with await creating as tides:
            await tides.add(3)
            await error_of(tides.die())  # Its replacement loads the same URL, though the page has moved.
            heights = await tides.heights()
        heights, missing
    """)

    assert heights == [3]
    assert "/deeper/tides.py answered 404" in missing


def test_packages_are_loaded_in_the_workers_alone(caller):
    assert caller.run("""
        async with await aw.StateWorker.create("tides.py", max_workers=1, packages=["numpy"]) as tides:
            tides.add(1), tides.add(4)
            mean = await tides.mean()
        mean, hasattr(pyodide_js.loadedPackages, "numpy")
    """) == (2.5, False)


def test_a_package_that_cannot_be_loaded_is_named(caller):
    kind, message = caller.run("await error_of(aw.StateWorker.create('tides.py', packages=['absent']))")

    assert kind == "StartupError"
    assert "absent" in message
