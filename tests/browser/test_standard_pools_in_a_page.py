from tests.standard_program import AS_WRITTEN, WITH_OUR_IMPORTS, standard_output

RUN = """
import contextlib, io
with contextlib.redirect_stdout(io.StringIO()) as printed:
    exec({!r}, globals())
printed.getvalue().splitlines()
"""


def test_a_program_prints_the_same_with_only_its_imports_changed(caller):
    assert caller.run(RUN.format(WITH_OUR_IMPORTS)) == standard_output()


def test_a_blocking_call_that_cannot_suspend_fails_at_once_with_advice(caller):
    problem = caller.run("""
        from anyworker.multiprocessing import Pool
        from pyodide.ffi import create_once_callable

        def block():
            with Pool(1) as pool:
                try:
                    pool.map(abs, [1])
                except RuntimeError as error:
                    return str(error)

        from_javascript = js.Function("call", "return () => call()")(create_once_callable(block))
        await js.Promise.resolve().then(from_javascript)
    """)
    assert "JSPI" in problem


def test_after_patch_it_needs_no_change_at_all(caller):
    assert caller.run("import multiprocessing; multiprocessing.Pool.__module__") == "multiprocessing.context"
    assert caller.run(f"aw.patch()\n{RUN.format(AS_WRITTEN)}") == standard_output()
