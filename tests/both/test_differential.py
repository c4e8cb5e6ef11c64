"""A job gives the result of a local call on a copy. See tests/differential/harness.py."""

import pytest

import anyworker as aw
from tests.differential.generator import generate_script, list_seeds
from tests.differential.harness import Script, compute_expected_outcomes, find_differences, load_corpus

COUNTER_SCRIPT = Script(
    "counter",
    """
from tests.differential.calls import submit
values = []
def append_value():
    values.append(0)
    return len(values)
submit(append_value)
submit(append_value)
values += [0, 0]
submit(append_value)
""",
)


@pytest.fixture(params=["cached", "uncached"])
def cache_mode(request, monkeypatch):
    if request.param == "uncached":
        monkeypatch.setattr("anyworker.serialization.encoder.USE_CACHE", False)


async def assert_no_differences(scripts):
    async with aw.Pool(1) as pool:
        differences = await find_differences(scripts, pool)
    if differences:
        pytest.fail("\n".join(differences), pytrace=False)


@pytest.mark.usefixtures("cache_mode")
async def test_the_corpus_gives_the_results_of_local_calls():
    await assert_no_differences(load_corpus())


@pytest.mark.usefixtures("cache_mode")
async def test_generated_programs_give_the_results_of_local_calls():
    await assert_no_differences(map(generate_script, list_seeds(40)))


def test_the_oracle_sees_the_callers_changes_and_no_earlier_calls():
    assert compute_expected_outcomes(COUNTER_SCRIPT) == ["1", "1", "3"]


async def test_the_harness_reports_a_pool_that_does_not_copy():
    class LocalPool:
        async def submit(self, function):
            return function()

    assert await find_differences([COUNTER_SCRIPT], LocalPool()) == [
        "counter:8: actual=2, expected=1",
        "counter:10: actual=5, expected=3",
    ]


def test_every_script_of_the_corpus_makes_calls():
    assert [script.name for script in load_corpus() if not compute_expected_outcomes(script)] == []
