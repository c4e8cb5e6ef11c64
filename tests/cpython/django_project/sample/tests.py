"""test_django.py runs these with Django's own runner, on PostgreSQL and on SQLite."""

import logging
import sys
import time
from contextlib import suppress
from datetime import datetime, timedelta
from unittest import mock

from django.conf import settings
from django.core import checks
from django.core.management import CommandError, call_command
from django.db import connection, models, transaction
from django.tasks import TaskResultStatus, default_task_backend, signals
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.test import SimpleTestCase, TestCase, TransactionTestCase, override_settings, tag
from django.utils import timezone

import anyworker as aw
from sample import tasks

logging.disable()


def override_backend(**parameters):
    return override_settings(TASKS=settings.TASKS | {"default": settings.TASKS["default"] | parameters})


def run_worker(*arguments):
    call_command("anyworker", "--burst", *arguments, verbosity=0)


def run_task(task, *args, **kwargs):
    result = task.enqueue(*args, **kwargs)
    run_worker()
    result.refresh()
    return result


class WorkerTestCase(TransactionTestCase):
    def setUp(self):
        tasks.calls.clear()
        self.queue = self.enterContext(default_task_backend.open_queue())
        for state in "waiting", "delayed":
            self.addCleanup(lambda state=state: self.queue.purge(state).result())

    def record_signals(self):
        received = []
        for name in "enqueued", "started", "finished":

            def receive(task_result, name=name, **_):
                received.append((name, task_result.status, sys.exc_info()[0]))

            signal = getattr(signals, f"task_{name}")
            signal.connect(receive, weak=False)
            self.addCleanup(signal.disconnect, receive)
        return received


class ResultTests(WorkerTestCase):
    def test_a_new_result_is_ready(self):
        result = tasks.echo.get_result(tasks.echo.using(priority=5).enqueue(1, key="a").id)
        self.assertEqual((result.status, result.attempts, result.started_at), ("READY", 0, None))
        self.assertEqual((result.args, result.kwargs, result.task.priority), ([1], {"key": "a"}, 5))

    def test_a_successful_result_has_its_value_times_and_worker(self):
        result = run_task(tasks.echo, 1, key="a")
        self.assertEqual(result.return_value, [[1], {"key": "a"}])
        self.assertTrue(result.enqueued_at <= result.started_at <= result.finished_at)
        self.assertEqual(result.started_at, result.last_attempted_at)
        self.assertRegex(" ".join(result.worker_ids), r"^\S+-\d+-\w{6}$")

    def test_arguments_are_converted_as_in_a_json_field(self):
        color = models.TextChoices("Color", "RED").RED
        result = run_task(tasks.echo, {1: (color, b"text")})
        self.assertEqual(result.return_value, [[{"1": ["RED", "text"]}], {}])

    def test_a_task_fails_at_its_first_error(self):
        result = run_task(tasks.raise_error)
        [error] = result.errors
        self.assertEqual((result.status, result.attempts), ("FAILED", 1))
        self.assertIs(error.exception_class, tasks.PaymentError)
        self.assertTrue(error.traceback.endswith("PaymentError: declined\n"), error.traceback)

    def test_a_truncated_traceback_keeps_the_exception_class(self):
        [error] = run_task(tasks.raise_error, "x" * 50_000).errors
        self.assertIs(error.exception_class, tasks.PaymentError)

    def test_an_async_task_s_error_is_recorded(self):
        self.assertIs(run_task(tasks.raise_error_async).errors[0].exception_class, ExceptionGroup)

    def test_a_return_value_that_is_not_json_fails_the_task(self):
        self.assertIs(run_task(tasks.return_set).errors[0].exception_class, TypeError)

    @mock.patch("anyworker.queue.lifecycle.FIRST_BACKOFF_SECONDS", 0)
    def test_with_several_attempts_only_the_last_one_finishes_the_task(self):
        received = self.record_signals()
        with override_backend(OPTIONS={"attempts": 2}):
            result = run_task(tasks.raise_error)
        self.assertEqual((result.attempts, len(result.errors)), (2, 2))
        self.assertEqual([name for name, *_ in received], ["enqueued", "started", "started", "finished"])

    def test_the_context_counts_a_retry(self):
        result = run_task(tasks.retry_once)
        self.assertEqual((result.return_value, result.errors), ([2, result.id], []))

    def test_an_async_task_gets_its_context(self):
        self.assertEqual(run_task(tasks.read_own_result).return_value, [1, "RUNNING"])

    def test_a_progress_report_does_not_erase_the_worker_id(self):
        self.assertNotEqual(run_task(tasks.report_progress).worker_ids, ["unknown"])

    def test_a_cancelled_job_is_a_failed_task(self):
        result = tasks.echo.enqueue()
        self.queue.cancel(result.id).result()
        self.assertEqual(tasks.echo.get_result(result.id).status, TaskResultStatus.FAILED)

    def test_an_unknown_id_does_not_exist(self):
        for result_id in "", "1", 1, "a-default", "a-other", "\0-default", "a" * 5000 + "-default":
            with self.subTest(result_id), self.assertRaises(TaskResultDoesNotExist):
                default_task_backend.get_result(result_id)

    def test_the_result_of_another_task_is_a_mismatch(self):
        with self.assertRaises(TaskResultMismatch):
            tasks.raise_error.get_result(tasks.echo.enqueue().id)

    async def test_the_async_methods_enqueue_and_read(self):
        result = await tasks.echo.aenqueue(7)
        self.assertEqual((await tasks.echo.aget_result(result.id)).args, [7])

    @override_settings(USE_TZ=False)
    def test_times_are_naive_without_use_tz(self):
        run_after = datetime.now() - timedelta(minutes=1)
        result = tasks.echo.get_result(run_task(tasks.echo.using(run_after=run_after)).id)
        self.assertEqual(result.task.run_after, run_after)
        self.assertLess(abs(result.finished_at - datetime.now()), timedelta(minutes=1))


class SchedulingTests(WorkerTestCase):
    def test_higher_priorities_run_first(self):
        for priority in 0, -100, 100:
            tasks.echo.using(priority=priority).enqueue(priority)
        run_worker("--concurrency=1")
        self.assertEqual(tasks.calls, [100, 0, -100])

    def test_a_deferred_task_is_due_at_run_after(self):
        run_after = timezone.now() + timedelta(hours=1)
        result = run_task(tasks.echo.using(run_after=run_after))
        self.assertEqual(result.status, TaskResultStatus.READY)
        self.assertLess(abs(self.queue.get(result.id).result().due_at - run_after), timedelta(seconds=20))

    def test_queues_are_served_in_the_order_of_the_setting(self):
        for name in "default", "urgent":
            tasks.echo.using(queue_name=name).enqueue(name)
        run_worker("--concurrency=1")
        self.assertEqual(tasks.calls, ["urgent", "default"])

    def test_a_worker_serves_only_the_given_queue(self):
        for name in "default", "urgent":
            tasks.echo.using(queue_name=name).enqueue(name)
        run_worker("--queue=urgent")
        self.assertEqual(tasks.calls, ["urgent"])

    def test_with_empty_queues_any_name_is_accepted(self):
        with override_backend(QUEUES=[]):
            result = tasks.echo.using(queue_name="é-" * 20).enqueue()
            run_worker("--queue", "é-" * 20)
            self.assertTrue(tasks.echo.get_result(result.id).is_finished)

    def test_a_task_that_was_declared_for_another_backend_runs(self):
        with mock.patch.dict("anyworker.django.registry.declared_tasks", clear=True):
            self.queue.add("sample.tasks.get_greeting", {"args": [], "kwargs": {}}, "1-default").result()
            run_worker()
        self.assertEqual(
            tasks.get_greeting.using(backend="default").get_result("1-default").return_value, "hello"
        )


class TransactionTests(WorkerTestCase):
    def test_a_task_is_added_at_the_commit(self):
        with transaction.atomic():
            result = tasks.echo.enqueue()
            self.assertIsNone(self.queue.get(result.id).result())
        self.assertEqual(self.queue.get(result.id).result().state, "waiting")

    def test_a_rolled_back_savepoint_drops_only_its_own_task(self):
        with transaction.atomic():
            tasks.echo.enqueue("committed")
            with suppress(ZeroDivisionError), transaction.atomic():
                tasks.echo.enqueue("rolled back")
                raise ZeroDivisionError
        run_worker()
        self.assertEqual(tasks.calls, ["committed"])

    def test_a_rolled_back_task_has_no_result_and_no_signal(self):
        received = self.record_signals()
        with transaction.atomic():
            result = tasks.echo.enqueue()
            transaction.set_rollback(True)
        self.assertRaises(TaskResultDoesNotExist, result.refresh)
        self.assertEqual(received, [])

    def test_arguments_that_cannot_be_stored_raise_before_the_commit(self):
        nested = []
        for _ in range(150):
            nested = [nested]
        with transaction.atomic(), self.assertRaises(aw.SerializationError):
            tasks.echo.enqueue(nested)

    @tag("in_database")
    def test_the_task_does_not_depend_on_commit_callbacks(self):
        with suppress(ZeroDivisionError), transaction.atomic():
            transaction.on_commit(lambda: 1 / 0)
            result = tasks.echo.enqueue()
        self.assertEqual(self.queue.get(result.id).result().state, "waiting")

    @tag("in_database")
    def test_a_manual_transaction_includes_the_task(self):
        transaction.set_autocommit(False)
        for name, end_transaction in ("rolled back", transaction.rollback), ("committed", transaction.commit):
            tasks.echo.enqueue(name)
            end_transaction()
        transaction.set_autocommit(True)
        run_worker()
        self.assertEqual(tasks.calls, ["committed"])

    def test_a_given_store_gets_the_task_at_the_commit(self):
        with override_backend(OPTIONS={"store": "memory://given"}), aw.Queue(store="memory://given") as queue:
            with transaction.atomic():
                tasks.echo.enqueue()
                self.assertEqual(queue.counts().result()["waiting"], 0)
            self.assertEqual(queue.counts().result()["waiting"], 1)


class UncommittedTests(TestCase):
    def test_a_task_is_ready_inside_a_test_case(self):
        result = tasks.echo.enqueue(1)
        result.refresh()
        self.assertEqual(tasks.echo.get_result(result.id).status, TaskResultStatus.READY)


@tag("store_independent")
class SignalTests(WorkerTestCase):
    def test_a_successful_task_sends_three_signals(self):
        received = self.record_signals()
        run_task(tasks.echo)
        expected = [
            ("enqueued", "READY", None),
            ("started", "RUNNING", None),
            ("finished", "SUCCESSFUL", None),
        ]
        self.assertEqual(received, expected)

    def test_task_finished_is_sent_while_the_exception_is_current(self):
        received = self.record_signals()
        for task, error_class in (
            (tasks.raise_error, tasks.PaymentError),
            (tasks.raise_error_async, ExceptionGroup),
        ):
            run_task(task)
            self.assertEqual(received[-1], ("finished", "FAILED", error_class))

    def test_a_receiver_s_error_does_not_fail_the_task(self):
        def receive(**_):
            raise RuntimeError

        for signal in signals.task_enqueued, signals.task_started, signals.task_finished:
            signal.connect(receive)
            self.addCleanup(signal.disconnect, receive)
        self.assertEqual(run_task(tasks.echo).status, TaskResultStatus.SUCCESSFUL)


class ConnectionTests(WorkerTestCase):
    def test_an_async_task_uses_the_orm(self):
        self.assertEqual(run_task(tasks.create_note, "text").return_value, 1)

    def test_async_tasks_do_not_share_a_thread(self):
        results = [tasks.meet_on_thread.enqueue(), run_task(tasks.meet_on_thread)]
        results[0].refresh()
        self.assertEqual([result.status for result in results], ["SUCCESSFUL"] * 2)

    @tag("in_database")  # Django never closes a SQLite database that is in memory.
    def test_no_connection_to_a_test_database_stays_open(self):
        with mock.patch.dict(connection.settings_dict, CONN_MAX_AGE=None):
            run_task(tasks.use_connection)
            run_task(tasks.use_connection_async)
        self.assertEqual([each.connection for each in tasks.used_connections], [None, None])


@tag("store_independent")
class StoredDataTests(WorkerTestCase):
    def add_job(self, job_type, data=None):
        data = {"args": [], "kwargs": {}} if data is None else data
        return self.queue.add(job_type, data, f"{time.time_ns()}-default", attempts=1).result()

    def test_a_function_that_is_not_a_task_is_never_called(self):
        job = self.add_job("sample.tasks.undeclared_function")
        run_worker()
        self.assertEqual((tasks.calls, self.queue.get(job.id).result().state), ([], "waiting"))

    def test_a_job_s_module_is_imported_only_if_the_settings_name_it(self):
        job = self.add_job("sample.extra_tasks.get_answer")
        run_worker()
        with self.assertRaisesMessage(TaskResultDoesNotExist, "not a declared task"):
            default_task_backend.get_result(job.id)
        self.assertNotIn("sample.extra_tasks", sys.modules)
        with override_backend(OPTIONS={"imports": ["sample.extra_tasks"]}):
            run_worker()
            self.assertEqual(default_task_backend.get_result(job.id).return_value, 42)

    def test_an_exception_class_path_imports_nothing(self):
        with mock.patch.object(tasks.PaymentError, "__module__", "tabnanny"):
            [error] = run_task(tasks.raise_error).errors
        with self.assertRaisesMessage(ValueError, "tabnanny.PaymentError"):
            _ = error.exception_class
        self.assertNotIn("tabnanny", sys.modules)

    def test_malformed_data_fails_the_job(self):
        job = self.add_job("sample.tasks.echo", {"args": "text"})
        run_worker()
        self.assertIn("must have a list 'args'", self.queue.get(job.id).result().errors[0])


class ConfigurationTests(SimpleTestCase):
    def test_a_check_names_an_invalid_option(self):
        for options, expected in (
            ({"STORE": "memory://"}, "not 'STORE'"),
            ({"store": "jobs.db"}, "store must be a URL"),
            ({"database": "other"}, "database must be one of default"),
            ({"attempts": 0}, "attempts must be"),
            ({"lease": "long"}, "lease must be"),
            ({"imports": "sample.tasks"}, "imports must be a list"),
            ({"store": "memory://", "url_parameters": {"schema": "jobs"}}, "url_parameters applies only"),
        ):
            with self.subTest(options), override_backend(OPTIONS=options):
                [message] = checks.run_checks()
                self.assertEqual(message.id, "anyworker.E001")
                self.assertIn(expected, message.msg)

    @override_settings(INSTALLED_APPS=["sample"])
    def test_a_check_warns_if_the_app_is_not_installed(self):
        self.assertEqual([message.id for message in checks.run_checks()], ["anyworker.W001"])

    def test_a_queue_name_must_fit_a_result_id(self):
        with override_backend(QUEUES=[]), self.assertRaisesMessage(InvalidTask, "1 to 40 characters"):
            tasks.echo.using(queue_name="q" * 41)

    def test_the_command_names_an_invalid_argument(self):
        for argument, expected in (
            ("--backend=missing", "'missing' doesn't exist"),
            ("--backend=immediate", "not anyworker.django.TaskBackend"),
            ("--queue=other", "not 'other'"),
            ("--concurrency=0", "concurrency must be"),
            ("--grace=-1", "grace must be"),
        ):
            with self.subTest(argument), self.assertRaisesMessage(CommandError, expected):
                run_worker(argument)
