"""The order example, on every store."""

import re
import runpy

import pytest
from example_scripts import EXAMPLES, run_script

pytestmark = pytest.mark.not_under_wine

SCRIPT = EXAMPLES / "order_pipeline.py"
EXPECTED_LINES = {
    1: [
        "charged $9.00",
        "the SMS gateway timed out",
        'texted "Thank you! We got $9.00, and your order is on its way."',
        "completed with payment UUID",
    ],
    2: [
        'emailed the approver "Please approve $52.00"',
        'emailed the approver "Reminder: please approve $52.00"',
        "charged $52.00",
        'texted "Thank you! We got $52.00, and your order is on its way."',
        "completed with payment UUID",
    ],
}


def get_order_lines(output, number):
    return re.findall(rf"(?m)^Order {number}: (.*)", re.sub(r"[0-9a-f-]{36}", "UUID", output))


def assert_expected_output(output):
    assert {number: get_order_lines(output, number) for number in EXPECTED_LINES} == EXPECTED_LINES
    [failure] = get_order_lines(output, 3)
    assert re.fullmatch(r"failed\. .*We sell no samovar", failure)


async def test_each_order_is_processed_once_on_the_store_in_the_environment(store, capsys, monkeypatch):
    monkeypatch.setenv("ANYWORKER_STORE", store)

    await runpy.run_path(str(SCRIPT))["main"]([])

    output = capsys.readouterr().out
    assert output.startswith(f"Processing 3 orders in {store}\n")
    assert_expected_output(output)


@pytest.mark.blocks
def test_the_script_processes_the_orders_in_the_default_store(tmp_path):
    result = run_script(SCRIPT, cwd=tmp_path)

    assert_expected_output(result.stdout)
    assert result.stderr == ""
