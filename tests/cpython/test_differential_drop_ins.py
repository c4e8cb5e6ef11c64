"""A program prints the same with a drop-in as with the implementation that it replaces."""

import subprocess
import sys
from pathlib import Path

from tests.differential.generator import (
    COMMON_DEFINITIONS,
    generate_joblib_program,
    generate_standard_program,
    list_seeds,
)

PROGRAM_DIRECTORY = Path(__file__).parents[1] / "differential" / "drop_ins"

STANDARD_TEMPLATE = """
import sys
if sys.argv[1] == "standard":
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import Pool
else:
    from anyworker.futures import ProcessPoolExecutor
    from anyworker.multiprocessing import Pool

{definitions}

def initialize_worker():
    {initializer_calls}

def submit(function, argument, observe):
    if pool_class is Pool:
        result = pool.apply(function, [argument])
    else:
        result = pool.submit(function, argument).result()
    print(function.__name__, observe(result))

if __name__ == "__main__":
    for pool_class in ProcessPoolExecutor, Pool:
        with pool_class(1, initializer=initialize_worker) as pool:
            {submit_calls}
"""

JOBLIB_TEMPLATE = """
import sys
from joblib import Parallel, delayed
import anyworker.joblib

def submit(function, argument, observe, catch=()):
    try:
        [result] = Parallel(2, backend=sys.argv[1])([delayed(function)(argument)])
    except catch as error:
        result = error
    print(sys._getframe(1).f_lineno, observe(result))

{programs}
"""


def assert_same_output(path, reference_name):
    expected, actual = (
        subprocess.check_output([sys.executable, path, name], text=True).splitlines()
        for name in (reference_name, "anyworker")
    )
    assert expected
    assert actual == expected


def test_state_lasts_in_a_worker_as_with_the_standard_pools():
    assert_same_output(PROGRAM_DIRECTORY / "standard_pools.py", "standard")


def test_generated_programs_print_the_same_as_with_the_standard_pools(tmp_path):
    seeds, path = list_seeds(30), tmp_path / "generated.py"
    path.write_text(
        STANDARD_TEMPLATE.format(
            definitions=COMMON_DEFINITIONS + "".join(map(generate_standard_program, seeds)),
            initializer_calls="; ".join(f"initialize_{seed}()" for seed in seeds[::2]),
            submit_calls="; ".join(f"submit_jobs_{seed}()" for seed in seeds),
        )
    )
    assert_same_output(path, "standard")


def test_joblib_calls_get_fresh_globals_as_with_loky():
    assert_same_output(PROGRAM_DIRECTORY / "joblib_calls.py", "loky")


def test_generated_programs_print_the_same_as_with_loky(tmp_path):
    path = tmp_path / "generated.py"
    programs = COMMON_DEFINITIONS + "".join(map(generate_joblib_program, list_seeds(5)))
    path.write_text(JOBLIB_TEMPLATE.format(programs=programs))
    assert_same_output(path, "loky")
