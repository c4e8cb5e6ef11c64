"""Workers start with the packages that jobs import, wherever that gives the result of a plain import."""

import pytest
from caller import Caller

from tools.static_server import static_server

INSTALL = """
    import contextlib, site
    from anyworker.backends.browser import launch

    SOURCES = {
        "heavy": '''
    import os, random, sys
    MODE = os.environ.get("HEAVY_MODE")
    os.environ.setdefault("HEAVY_DEFAULT", "set")
    HAS_CONFIG = os.path.exists("heavy.ini")
    unseeded, seeded, stream = random.Random(), random.Random(7), sys.stdout
    ''',
        "bound": "from js import Object",
    }
    for name, source in SOURCES.items():
        Path(site.getsitepackages()[0], f"{name}.py").write_text(source + "\\n#" + "." * 600_000)
    os.environ["PASSWORD"] = "private-setting"
    Path("private-name.txt").write_text("private-text")

    def inspect_packages():
        preloaded = [name for name in ("heavy", "bound") if name in sys.modules]
        import bound, heavy
        has_bytecode = os.path.exists(bound.__spec__.cached)
        return dict(
            preloaded=preloaded, has_bytecode=has_bytecode, mode=heavy.MODE, has_config=heavy.HAS_CONFIG,
            unseeded=heavy.unseeded.random(), seeded=heavy.seeded.random(), prints=heavy.stream is sys.stdout,
        )

    async def inspect_new_worker(**options):
        async with aw.Pool(1, **options) as pool:
            return await pool.submit(inspect_packages)

    async def wait_for_snapshot():
        await launch._installation.learner._task
        while launch.page._tasks:
            await next(iter(launch.page._tasks))
"""
FIND_PRIVATE_DATA = """async () => {
    const cache = await caches.open("anyworker");
    const texts = await Promise.all((await cache.matchAll()).map((response) => response.text()));
    return texts.map((text) => [text.includes("HEAVY_MODE"), text.match(/private-(setting|text|name)/)]);
}"""
SEEDED = 0.32383276483316237  # random.Random(7).random()


def visit(page, url):
    caller = Caller(page, url)
    caller.run(INSTALL)
    return caller


@pytest.fixture(scope="module")
def later_visit(browser, served):
    with static_server(served) as url, browser.new_context() as context:
        page = context.new_page()
        first = visit(page, url)
        assert first.run("await inspect_new_worker()")["preloaded"] == []
        first.run("await wait_for_snapshot()")
        yield visit(page, url)


def test_a_later_visit_preloads_what_a_snapshot_can_hold_and_has_bytecode_for_the_rest(later_visit):
    first, second = later_visit.run("await inspect_new_worker(), await inspect_new_worker()")

    assert first.pop("unseeded") != second.pop("unseeded")
    assert first == second
    assert (first["preloaded"], first["seeded"]) == (["heavy"], SEEDED)
    assert (first["has_bytecode"], first["prints"]) == (True, True)
    assert later_visit.page.evaluate(FIND_PRIVATE_DATA) == [[False, None], [True, None]]


def test_an_import_that_would_differ_is_not_preloaded(later_visit):
    with_variable, with_file, shadowed = later_visit.run("""
        os.environ["HEAVY_MODE"] = "fast"
        with_variable = await inspect_new_worker()
        del os.environ["HEAVY_MODE"]
        os.mkdir("project")
        with contextlib.chdir("project"):
            Path("heavy.ini").touch()
            with_file = await inspect_new_worker()
            os.rename("heavy.ini", "heavy.py")
            async with aw.Pool(1) as pool:
                shadowed = await pool.submit(lambda: __import__("heavy").__file__)
        with_variable, with_file, shadowed
    """)

    assert (with_variable["mode"], with_file["has_config"]) == ("fast", True)
    assert shadowed.endswith("project/heavy.py")


def test_an_edited_package_is_imported_again_also_after_an_initializer_has_configured_it(later_visit):
    outcomes = later_visit.run("""
        with open(f"{site.getsitepackages()[0]}/heavy.py", "a") as file:
            file.write("\\nMODE = f'edited {MODE}'")
        configure = lambda: os.environ.update(HEAVY_MODE="slow")
        first = await inspect_new_worker(initializer=configure)
        await wait_for_snapshot()
        first, await inspect_new_worker(initializer=configure)
    """)

    assert [(each["mode"], each["has_bytecode"]) for each in outcomes] == [
        ("edited slow", False),
        ("edited slow", True),
    ]
