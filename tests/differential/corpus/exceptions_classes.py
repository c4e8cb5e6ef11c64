from tests.differential.calls import submit


class ValidationError(ValueError):
    def __init__(self, field, *, limit):
        super().__init__(f"{field} exceeds {limit}")
        self.field, self.limit = field, limit


def validate_field(field):
    raise ValidationError(field, limit=3)


def describe_error(error):
    return type(error) is ValidationError, error.args, error.field, error.limit


def raise_group():
    raise ExceptionGroup("both", [ValidationError("a", limit=1), ValidationError("b", limit=2)])


submit(validate_field, "age", catch=ValidationError, observe=describe_error)
submit(describe_error, ValidationError("size", limit=1))
submit(raise_group, catch=ExceptionGroup, observe=lambda group: list(map(describe_error, group.exceptions)))
