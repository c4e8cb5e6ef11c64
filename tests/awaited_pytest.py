"""pytest's main loop as a coroutine, for a browser without JSPI, where nothing can block on a test."""

import inspect

import pytest
from _pytest.config import _prepareconfig
from _pytest.runner import call_and_report

import waiting


async def main(arguments, plugins):
    config = _prepareconfig(arguments, plugins)
    config._do_configure()
    session = pytest.Session.from_config(config)
    config.hook.pytest_sessionstart(session=session)
    config.hook.pytest_collection(session=session)
    for item in session.items:
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        if call_and_report(item, "setup").passed:
            await report(item, "call", call(item))
        await report(item, "teardown", tear_down(item))
    exit_code = pytest.ExitCode.TESTS_FAILED if session.testsfailed else pytest.ExitCode.OK
    config.hook.pytest_sessionfinish(session=session, exitstatus=exit_code)
    config._ensure_unconfigure()
    return exit_code


async def call(item):
    plugin = item.config.pluginmanager.getplugin
    capture, caplog = plugin("capturemanager").item_capture, plugin("logging-plugin")._runtest_for
    with capture("call", item), caplog(item, "call"):
        if inspect.iscoroutinefunction(item.obj):
            await waiting.start_test(item)
        else:
            item.runtest()


async def tear_down(item):
    item.ihook.pytest_runtest_teardown(item=item, nextitem=None)
    while waiting.unfinished:
        await waiting.unfinished.pop(0)


async def report(item, when, phase):
    failure = None
    try:
        await phase
    except BaseException as error:
        failure = error

    def replay():
        if failure is not None:
            raise failure

    made = item.ihook.pytest_runtest_makereport(item=item, call=pytest.CallInfo.from_call(replay, when))
    item.ihook.pytest_runtest_logreport(report=made)
