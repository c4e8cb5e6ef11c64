"""Process orders with a workflow: price, approval if the total is large, payment, and an SMS.

Each finished task is stored, so a failed SMS is retried alone, and a restart charges nobody twice.
The same file runs on CPython and on Pyodide. To move it to Redis, set ANYWORKER_STORE=redis://127.0.0.1:6379.
"""

import argparse
import asyncio
import logging
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from uuid import UUID, uuid4

import anyworker as aw

PRICES = {"tea": Decimal("4.50"), "teapot": Decimal("24.00"), "cup": Decimal("7.00")}
APPROVAL_THRESHOLD = Decimal(50)
REMINDER_DELAY = timedelta(seconds=0.5)  # A day works the same way: a waiting workflow occupies no worker.
APPROVAL_TIMEOUT = timedelta(days=7)

queue = aw.Queue("orders")
timed_out_numbers: set[int] = set()  # The state of the simulated SMS gateway.


@dataclass
class Order:
    id: UUID
    number: int
    quantities: dict[str, int]


@dataclass
class Receipt:
    payment_id: UUID
    total: Decimal


@queue.task
def compute_total(order: Order) -> Decimal:
    if unknown_items := order.quantities.keys() - PRICES.keys():
        raise aw.Fail(f"We sell no {', '.join(sorted(unknown_items))}")  # Another attempt would not help.
    return sum((PRICES[item] * quantity for item, quantity in order.quantities.items()), Decimal(0))


@queue.task
async def notify_approver(order: Order, text: str) -> None:
    print_status(order, f'emailed the approver "{text}"')


@queue.task
async def charge_card(order: Order, total: Decimal) -> Receipt:
    """A crash within a task repeats it, so a real one would pass `order.id` as its idempotency key."""
    print_status(order, f"charged ${total}")
    return Receipt(uuid4(), total)


@queue.task(attempts=5, backoff=0.2)
async def send_sms(order: Order, text: str) -> None:
    if order.number == 1 and order.number not in timed_out_numbers:
        timed_out_numbers.add(order.number)
        print_status(order, "the SMS gateway timed out")
        raise ConnectionError("The SMS gateway timed out")
    print_status(order, f'texted "{text}"')


@queue.workflow
async def process_order(order: Order) -> Receipt | None:
    """After a restart this runs again from the top, so all its side effects are in tasks."""
    total = await compute_total.submit(order)
    if total > APPROVAL_THRESHOLD and not await request_approval(order, total):
        await send_sms.submit(order, "Sorry, your order was not approved.")
        return None
    receipt = await charge_card.submit(order, total)
    await send_sms.submit(order, f"Thank you! We got ${receipt.total}, and your order is on its way.")
    return receipt


async def request_approval(order: Order, total: Decimal) -> bool:
    for prefix, timeout in ("Please", REMINDER_DELAY), ("Reminder: please", APPROVAL_TIMEOUT):
        await notify_approver.submit(order, f"{prefix} approve ${total}")
        try:
            return await aw.wait_for_signal("approval", timeout=timeout) is True
        except TimeoutError:
            continue
    return False


def print_status(order: Order, text: str) -> None:
    print(f"Order {order.number}: {text}", flush=True)


def approve_after_reminder(notification: aw.Job) -> None:
    """Simulates an approver who ignores the first email."""
    if notification.parent_id and notification.data["text"].startswith("Reminder"):
        queue.send_signal(notification.parent_id, "approval", True)


async def submit_order(order: Order) -> None:
    try:
        receipt = await process_order.options(id=str(order.id)).submit(order)
    except aw.JobFailed as error:
        print_status(order, f"failed. {error}")
    else:
        print_status(order, f"completed with payment {receipt.payment_id}" if receipt else "rejected")


async def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manual", action="store_true", help="approve order 2 yourself, from another shell")
    is_manual = parser.parse_args(arguments).manual
    orders = [
        Order(uuid4(), 1, {"tea": 2}),
        Order(uuid4(), 2, {"teapot": 1, "cup": 4}),
        Order(uuid4(), 3, {"samovar": 1}),
    ]
    async with queue, aw.Worker() as worker:
        print(f"Processing {len(orders)} orders in {queue.store}")
        if is_manual:
            print(f"To approve order 2, run: anyworker signal {orders[1].id} approval true --queue orders")
        else:
            await queue.on("completed", approve_after_reminder, type=notify_approver.name)
        worker.register_tasks(queue)
        await asyncio.gather(worker.start(), *map(submit_order, orders))


if __name__ == "__main__":
    logging.getLogger("anyworker").setLevel(logging.CRITICAL)  # This script prints the failures itself.
    asyncio.run(main())
