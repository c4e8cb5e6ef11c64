from tests.differential.calls import create_by_value_module, submit

SOURCE = "name = __name__\ndef get_name(): return name"
first = create_by_value_module("differential_first", SOURCE).get_name
second = create_by_value_module("differential_second", SOURCE).get_name
namespace = {"__name__": "__main__", "name": "namespace"}
exec("def get_name(): return name", namespace)
third = namespace["get_name"]
name = "script"
for function in first, second, third:
    submit(function)
submit(lambda: (first(), second(), third(), name))
