from tests.differential.calls import submit

setting = None


def get_setting():
    return setting


for setting in (  # noqa: B007
    1,
    1.0,
    True,
    0.0,
    -0.0,
    "1",
    b"1",
    (1,),
    (1.0,),
    (True,),
    frozenset([1]),
    frozenset([1.0]),
    None,
):
    submit(get_setting)
