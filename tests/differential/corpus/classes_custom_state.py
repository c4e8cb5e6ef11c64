import copy
import pickle
import threading

from tests.differential.calls import submit


class Session:
    def __init__(self, name):
        self.name, self.lock = name, threading.Lock()

    def __getstate__(self):
        return {"name": self.name}

    def __setstate__(self, state):
        self.__init__(prefix + state["name"].removeprefix(prefix))

    def __hash__(self):
        return hash(self.name)


prefix = "user:"
sessions = {Session("user:a")}
submit(lambda: [(session.name, session.lock.locked(), session in sessions) for session in sessions])
submit(lambda session: copy.deepcopy(session).name, Session("user:b"))
submit(lambda session: type(pickle.loads(pickle.dumps(session))) is Session, Session("user:c"))
