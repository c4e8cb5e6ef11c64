from tests.differential.calls import submit

in_lambda, in_generator, in_class_body, in_method, in_default, reassigned = range(6)


def read_names():
    class Local:
        value = in_class_body
        reassigned = reassigned

        def get_value(self, default=in_default):
            return in_method, default

    values = (in_generator for _ in range(1))
    return (lambda: lambda: in_lambda)()(), next(values), Local.value, Local.reassigned, Local().get_value()


submit(read_names)
in_lambda, in_generator, in_class_body, in_method, in_default, reassigned = "abcdef"
submit(read_names)
