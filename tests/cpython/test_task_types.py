"""What mypy makes of a user's file."""

import re
import subprocess
import sys

USER_FILE = """\
from decimal import Decimal
from typing import assert_type

import anyworker as aw

queue = aw.Queue("shop")

@queue.task(attempts=8)
def charge(order_id: int, total: Decimal) -> str:
    return ""

@queue.task
async def count(text: str) -> int:
    return 0

@queue.workflow()
async def checkout(order_id: int) -> list[int]:
    assert_type(await aw.run_step(count, ""), int)
    await aw.run_step.options(attempts=1)(charge, order_id, 1.5)  # call-overload
    return await count.map(["a"])

async def main(untyped_job: aw.Job) -> None:
    job = await charge.enqueue(1, total=Decimal(1))
    assert_type(await job.wait(), str)
    assert_type(await count.options(delay=1).submit("a"), int)
    assert_type(await checkout.submit(1), list[int])
    assert_type(charge(1, Decimal(1)), str)
    assert_type(await count("a"), int)
    await charge.enqueue("1", Decimal(1))  # arg-type
    await charge.options(id="a").submit(1)  # call-arg
    queue.task(atempts=1)  # call-overload
    aw.Worker().register(charge)
    aw.Worker().register_tasks(queue)
"""


def test_wrong_arguments_are_refused_and_results_are_typed(tmp_path):
    (tmp_path / "shop.py").write_text(USER_FILE)
    command = [sys.executable, "-m", "mypy", "--strict", "shop.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    errors = [
        (int(line), code) for line, code in re.findall(r"(?m)^shop.py:(\d+): error: .*\[(.*)\]$", output)
    ]
    lines = enumerate(USER_FILE.splitlines(), 1)
    assert errors == [(number, line.partition("# ")[2]) for number, line in lines if "# " in line], output
