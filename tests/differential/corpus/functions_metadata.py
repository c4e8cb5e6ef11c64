from tests.differential.calls import submit


def convert_value(value: int):
    """First."""
    return 1


def describe_function():
    function = convert_value
    names = function.__name__, function.__qualname__, function.__module__, function.__doc__
    return names, function.__annotations__, vars(function), function(0)


def modify_function():
    convert_value.__doc__ = convert_value.__name__ = convert_value.owner = "job"
    convert_value.__annotations__["return"] = bytes


submit(describe_function)
submit(modify_function)
submit(describe_function)
for attribute in "__name__", "__qualname__", "__module__", "__doc__", "version":
    setattr(convert_value, attribute, "changed")
    submit(describe_function)
convert_value.__annotations__["value"] = str
submit(describe_function)
convert_value.__code__ = (lambda value: 2).__code__
submit(describe_function)
