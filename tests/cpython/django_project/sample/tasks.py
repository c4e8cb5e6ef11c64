import asyncio
import threading
import time
from pathlib import Path

from asgiref.sync import sync_to_async
from django.db import connection, connections
from django.tasks import task

import anyworker as aw
from sample.models import Note

calls = []
used_connections = []
thread_barrier = threading.Barrier(2, timeout=20)


class PaymentError(Exception):
    pass


def undeclared_function():
    calls.append("undeclared")


@task
def echo(*args, **kwargs):
    calls.extend(args)
    return [args, kwargs]


@task(backend="immediate")
def get_greeting():
    return "hello"


@task
def raise_error(message="declined"):
    raise PaymentError(message)


@task
async def raise_error_async():
    raise ExceptionGroup("several", [PaymentError()])


@task
def return_set():
    return {1}


@task
def report_progress():
    aw.progress(1, 2, "half")


@task(takes_context=True)
def retry_once(context):
    if context.attempt == 1:
        raise aw.Retry()
    return [context.attempt, context.task_result.id]


@task(takes_context=True)
async def read_own_result(context):
    return [context.attempt, context.task_result.status]


@task
async def create_note(text):
    await Note.objects.acreate(text=text)
    return await Note.objects.acount()


@task
async def meet_on_thread():
    await sync_to_async(thread_barrier.wait)()


@task
def use_connection():
    Note.objects.count()
    used_connections.append(connections["default"])


@task
async def use_connection_async():
    await sync_to_async(use_connection.func)()


@task
def get_backend_process_id():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return cursor.fetchone()[0]


@task
def terminate_connection():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_terminate_backend(pg_backend_pid())")


@task
def wait_for_file():
    Path("started").touch()
    while not Path("released").exists():
        time.sleep(0.005)


@task
async def wait_forever():
    Path("started").touch()
    await asyncio.Event().wait()
