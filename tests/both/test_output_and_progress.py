import logging
import sys
import time
import warnings

import pytest

import anyworker as aw
from support import loop_forever, wait_until


async def test_what_a_job_prints_is_in_the_callers_streams_by_the_time_of_its_result(capsys):
    def talk():
        print("é" * 20_000, end="")
        print("trouble", file=sys.stderr)

    async with aw.Pool(1) as pool:
        await pool.submit(talk)
        assert capsys.readouterr() == ("é" * 20_000, "trouble\n")


async def test_warnings_go_through_the_callers_filters():
    async with aw.Pool(1) as pool:
        with pytest.warns(FutureWarning, match="soon"):
            await pool.submit(lambda: warnings.warn("soon", FutureWarning, stacklevel=1))


async def test_log_records_reach_the_callers_handlers_at_the_callers_levels(caplog):
    def work():
        log = logging.getLogger("jobs")
        log.debug("detail %s", 1)
        try:
            raise KeyError("why")
        except KeyError:
            log.exception("trouble", extra={"source": (n for n in ())})

    async with aw.Pool(1) as pool:
        await pool.submit(work)
        assert caplog.messages == ["trouble"]
        assert "KeyError: 'why'" in caplog.text
        caplog.set_level(logging.DEBUG, "jobs")
        await pool.submit(work)
        assert caplog.messages[1:] == ["detail 1", "trouble"]


async def test_a_handler_that_both_sides_have_gets_a_record_once(capsys, caplog):
    def add_handler():
        logging.getLogger("library").handlers = [logging.StreamHandler(sys.stdout)]

    add_handler()
    async with aw.Pool(1, initializer=add_handler) as pool:
        await pool.submit(lambda: logging.getLogger("library").warning("once"))
    logging.getLogger("library").handlers = []
    assert (capsys.readouterr().out, caplog.messages) == ("once\n", ["once"])


async def test_progress_from_a_tight_loop_is_coalesced_and_the_last_report_arrives():
    def count():
        for done in range(1, 100_001):
            aw.progress(done, 100_000, "counting")
            if done % 10_000 == 0:
                time.sleep(0.03)

    reports = []
    async with aw.Pool(1) as pool:
        await pool.submit(count).then(str).on_progress(reports.append)
    assert 2 < len(reports) < 2000
    assert reports == sorted(reports)
    assert reports[-1] == (100_000, 100_000, "counting")


async def test_progress_arrives_while_the_job_never_yields():
    reports = []
    async with aw.Pool(1) as pool:
        job = pool.submit(lambda: (aw.progress(1, 2), loop_forever())).on_progress(reports.append)
        await wait_until(lambda: reports)
        assert not job.done()
        job.cancel()
