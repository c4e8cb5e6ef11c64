import dataclasses
import inspect
from dataclasses import KW_ONLY, MISSING

from tests.differential.calls import submit


def compare_sentinels(argument, default=MISSING):
    return argument is dataclasses.MISSING, default is dataclasses.MISSING, KW_ONLY is dataclasses.KW_ONLY


submit(compare_sentinels, MISSING)
submit(
    lambda values: [values[0] is inspect.Parameter.empty, values[1] is ...], [inspect.Parameter.empty, ...]
)
submit(lambda: dataclasses.MISSING, observe=lambda result: result is MISSING)
