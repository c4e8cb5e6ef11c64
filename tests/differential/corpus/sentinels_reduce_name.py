from tests.differential.calls import submit


class Marker:
    def __init__(self, name):
        self.name = name

    def __reduce__(self):
        return self.name


START, END = Marker("START"), Marker("END")
submit(lambda marker: (marker is START, marker is END, marker.name), END)
submit(lambda marker: marker.name, START)
submit(lambda: END, observe=lambda marker: marker is END)
