from tests.differential.calls import submit

created_names = []


class Singleton(type):
    instances = {}  # noqa: RUF012

    def __new__(cls, name, bases, namespace, *, label):
        created_names.append(name)
        return super().__new__(cls, name, bases, {**namespace, "label": label.upper()})

    def __call__(cls):
        if cls not in Singleton.instances:
            Singleton.instances[cls] = super().__call__()
        return Singleton.instances[cls]


class Service(metaclass=Singleton, label="mail"):
    pass


def describe_service():
    count = len(Singleton.instances)
    return count, Service() is Service(), Service.label, created_names


submit(describe_service)
submit(describe_service)
submit(lambda service: service is Service(), Service())
