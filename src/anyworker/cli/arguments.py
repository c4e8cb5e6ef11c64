"""The commands, their arguments and their help."""

import re
from argparse import (
    Action,
    ArgumentError,
    ArgumentParser,
    ArgumentTypeError,
    Namespace,
    RawDescriptionHelpFormatter,
)
from collections.abc import Callable
from textwrap import fill
from typing import Any, NamedTuple, NoReturn

from anyworker.cli import bus_commands, exits, manager_commands, queue_commands, supervisor
from anyworker.queue.consumer import GRACE_SECONDS
from anyworker.stores.records import STATES

SECONDS_BY_UNIT = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
EPILOG = f"""\
A TIME is like 90 (seconds), 500ms, 30s, 15m, 1h or 7d.
A manager's token is read from ANYWORKER_TOKEN.

{exits.HELP}"""


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise exits.CommandError(f"{message}. See {self.prog} --help")


class StoreOnce(Action):
    """argparse would silently keep the last value."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, _: Any = None) -> None:
        if vars(namespace).get(f"has_{self.dest}"):
            raise ArgumentError(self, "this command accepts it only once")
        vars(namespace).update({self.dest: value, f"has_{self.dest}": True})


class StoreHeader(Action):
    def __call__(self, parser: ArgumentParser, namespace: Namespace, text: Any, _: Any = None) -> None:
        name, separator, value = text.partition("=")
        if not re.fullmatch(r"[^\s:]+", name) or not separator:
            raise ArgumentError(self, f"expected NAME=VALUE, with no space or colon in NAME, got {text!r}")
        if name in (headers := namespace.headers or {}):
            raise ArgumentError(self, f"the header {name!r} is repeated")
        namespace.headers = headers | {name: value}


class Command(NamedTuple):
    run: Callable[[Namespace], int]
    add_arguments: Callable[[ArgumentParser], None]
    summary: str
    example: str


def parse_arguments(argv: list[str]) -> Namespace:
    root_parser = Parser(
        "anyworker",
        description="Durable job queues and publish/subscribe, on SQLite, PostgreSQL, Redis or a manager.",
        epilog=EPILOG,
        formatter_class=RawDescriptionHelpFormatter,
    )
    commands = root_parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (run, add_arguments, summary, example) in COMMANDS.items():
        parser = commands.add_parser(
            name,
            help=summary,
            description=fill(f"{summary[0].upper()}{summary[1:]}.", 78),
            epilog=f"example:\n  anyworker {name} {example}\n\n{EPILOG}",
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        parser.set_defaults(run=run)
        add_arguments(parser)
        parser.add_argument(
            "--store",
            metavar="URL",
            help="sqlite:///FILE, postgresql://HOST/DATABASE, redis://HOST or a manager's http://HOST:PORT "
            "(default: ANYWORKER_STORE, or else anyworker.db here)",
        )
        if name != "worker":
            parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    if argv and argv[0] in COMMANDS:  # Only a command's own parser allows options between its arguments.
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return root_parser.parse_args(argv or ["--help"])


def _parse_duration(text: str) -> float:
    if not (match := re.fullmatch(r"(\d*\.?\d+) ?([a-z]*)", text)) or match[2] not in SECONDS_BY_UNIT:
        raise ArgumentTypeError(f"{text!r} is not a duration such as 90, 30s, 15m, 1h or 7d")
    return float(match[1]) * SECONDS_BY_UNIT[match[2]]


def _create_integer_parser(minimum: int, maximum: int) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) <= maximum:
            raise ArgumentTypeError(f"{text!r} is not an integer from {minimum} to {maximum}")
        return int(text)

    return parse_integer


def _parse_app(text: str) -> str:
    if not re.fullmatch(r"[\w.]+(?<!\.py):[\w.]+", text):
        raise ArgumentTypeError(f"{text!r} is not like app:worker, for the name `worker` in app.py")
    return text


def _add_queue_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--queue", action=StoreOnce, default="default", metavar="NAME", help="the queue (default: default)"
    )


def _add_serve_arguments(parser: ArgumentParser) -> None:
    option = parser.add_argument
    option("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    option(
        "--port",
        type=_create_integer_parser(0, 65535),
        default=1337,
        help="0 picks a free port (default: 1337)",
    )
    option("--origin", action="append", default=[], metavar="URL", help="allow this site's pages; repeatable")
    option(
        "--max-connections",
        type=_create_integer_parser(1, 1_000_000),
        metavar="N",
        help="refuse further HTTP connections and WebSockets (default: 10000)",
    )


def _add_worker_arguments(parser: ArgumentParser) -> None:
    option = parser.add_argument
    option(
        "app",
        type=_parse_app,
        metavar="MODULE:NAME",
        help="a Worker, or a Queue with tasks, imported from the working directory",
    )
    option(
        "--queue",
        action="append",
        dest="queues",
        metavar="NAME",
        help="a queue to consume; repeatable, and earlier ones have priority "
        "(default: the queues of the app's tasks, or else default)",
    )
    option(
        "--processes",
        type=_create_integer_parser(1, 1000),
        default=1,
        metavar="N",
        help="how many to run (default: 1)",
    )
    option(
        "--grace",
        type=_parse_duration,
        default=GRACE_SECONDS,
        metavar="TIME",
        help=f"for running jobs after SIGTERM or Ctrl-C (default: {GRACE_SECONDS}s)",
    )
    option(
        "--lease",
        type=_parse_duration,
        metavar="TIME",
        help="until a dead process's jobs go to another (default: 10s)",
    )
    option(
        "--keep",
        type=_parse_duration,
        metavar="TIME",
        help="to keep completed and cancelled jobs (default: 1d)",
    )
    option("--keep-count", type=int, metavar="N", help="how many of those to keep (default: all)")


def _add_job_arguments(parser: ArgumentParser) -> None:
    option = parser.add_argument
    option("type", metavar="TYPE", help="the type that a worker has registered")
    option("data", nargs="?", metavar="JSON", help="one job's data, or - for --file - (default: null)")
    option("--file", help="JSON Lines or an array of objects, with a job for each; - is standard input")
    option("--arrays", choices=("each", "whole"), help="is an array in the file a job for each item, or one?")
    _add_queue_argument(parser)
    option("--id", help="if a job with this id is unfinished or completed, none is added")
    option("--delay", type=_parse_duration, default=0, metavar="TIME", help="before the first attempt")
    option("--priority", type=int, default=0, metavar="N", help="higher goes first (default: 0)")
    option("--attempts", type=int, default=3, metavar="N", help="the maximum number of runs (default: 3)")
    option("--timeout", type=_parse_duration, metavar="TIME", help="for each attempt (default: none)")
    option("--concurrency-key", metavar="KEY", help="jobs with the same key run one at a time, in order")
    option("--header", action=StoreHeader, dest="headers", metavar="NAME=VALUE", help="repeatable")
    option("--wait", action="store_true", help="wait for the jobs, and print their values instead of ids")


def _add_listing_arguments(parser: ArgumentParser) -> None:
    option = parser.add_argument
    option("id", nargs="?", metavar="ID", help="show this job, with its errors")
    _add_queue_argument(parser)
    option("--state", choices=STATES, metavar="STATE", help=f"list a page of these: {', '.join(STATES)}")
    option("--limit", type=int, default=50, metavar="N", help="the page size (default: 50)")
    option("--after", metavar="ID", help="the last job of the previous page")


def _add_retry_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="failed or cancelled jobs")
    parser.add_argument("--all", action="store_true", help="every failed job")
    _add_queue_argument(parser)


def _add_signal_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="the workflow's job")
    parser.add_argument("name", metavar="NAME", help="the name that it passes to wait_for_signal")
    parser.add_argument("value", nargs="?", metavar="JSON", help="the signal's value (default: null)")
    _add_queue_argument(parser)


def _add_publish_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("channel", metavar="CHANNEL", help="such as prod:webapp:users")
    parser.add_argument("data", nargs="?", metavar="JSON", help="the message's data (default: null)")


def _add_subscribe_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "pattern", metavar="PATTERN", help="a glob for a channel, or its prefix up to a colon"
    )
    parser.add_argument(
        "--count", type=_create_integer_parser(1, 10**9), metavar="N", help="end after this many messages"
    )


def _add_token_arguments(parser: ArgumentParser) -> None:
    option = parser.add_argument
    actions = "some of add,work,signal,publish,subscribe,admin"
    option("--allow", action="append", required=True, metavar="ACTIONS", help=actions)
    option("--queue", action="append", metavar="NAME", help="only this queue; repeatable (default: all)")
    option("--channel", action="append", metavar="PATTERN", help="only these; repeatable (default: all)")
    option("--expires", type=_parse_duration, default=3600, metavar="TIME", help="from now (default: 1h)")


COMMANDS = {
    "serve": Command(
        manager_commands.serve,
        _add_serve_arguments,
        "run a manager and its dashboard; with no ANYWORKER_TOKEN, make one and print it",
        "--store redis://localhost --origin https://example.com",
    ),
    "worker": Command(
        supervisor.run_supervisor,
        _add_worker_arguments,
        "run a Worker, or a Queue's tasks, in processes that are restarted if they die",
        "app:worker --queue sms --processes 4",
    ),
    "add": Command(
        queue_commands.add_jobs,
        _add_job_arguments,
        "add jobs, all or none, and print their ids",
        "notify '{\"order\": 1}'",
    ),
    "jobs": Command(
        queue_commands.show_jobs,
        _add_listing_arguments,
        "count a queue's jobs, list some, or show one",
        "--state failed",
    ),
    "retry": Command(
        queue_commands.retry_jobs,
        _add_retry_arguments,
        "queue jobs again, and print their ids",
        "--all --queue sms",
    ),
    "signal": Command(
        queue_commands.send_signal,
        _add_signal_arguments,
        "send a signal to an unfinished workflow",
        "order-7 approval true --queue orders",
    ),
    "publish": Command(
        bus_commands.publish_message,
        _add_publish_arguments,
        "send a message to the current subscribers",
        "prod:web '[1, 2]'",
    ),
    "subscribe": Command(
        bus_commands.print_messages,
        _add_subscribe_arguments,
        "print messages as they arrive",
        "'prod:*' --count 1",
    ),
    "token": Command(
        manager_commands.token,
        _add_token_arguments,
        "sign a narrower, expiring token with the manager's own, without using a store",
        "--allow add,work --queue sms --expires 1h",
    ),
}
