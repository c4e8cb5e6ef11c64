from tests.differential.calls import submit

instances = []
for version in range(3):

    class Model:
        number = version

    instances.append(Model())
    submit(lambda: [(instance.number, isinstance(instance, Model)) for instance in instances])
