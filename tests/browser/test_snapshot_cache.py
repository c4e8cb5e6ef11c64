"""A later visit restores its first worker from Cache Storage, but only from a snapshot that fits."""

from caller import Caller, lay_out

# Each boot draws its own seed for hashing strings, so equal hashes mean a common snapshot.
SEED = """
    from anyworker.backends.browser import page
    async with aw.Pool(1) as pool:
        seed = await pool.submit(hash, "tide")
    while page._tasks:
        await next(iter(page._tasks))
    seed
"""
PRIVATE = """
    os.environ["PASSWORD"] = "private-setting"
    Path("private-directory").mkdir()
    Path("private-directory/module.py").write_text("'private-text'")
    Path("private-name.py").touch()
    sys.path.append(os.path.abspath("private-directory"))
"""
STORED = """async () => {
    const cache = await caches.open("anyworker");
    const texts = await Promise.all((await cache.matchAll()).map((response) => response.text()));
    return texts.map((it) => [it.includes("MessagePort"), it.match(/private-(setting|directory|text|name)/)]);
}"""
FLIP_ONE_BIT = """async () => {
    const cache = await caches.open("anyworker");
    const [request] = await cache.keys();
    const response = await cache.match(request);
    const bytes = new Uint8Array(await response.arrayBuffer());
    bytes[bytes.length - 1] ^= 1;
    await cache.put(request, new Response(bytes, { headers: response.headers }));
}"""
NEW_BUILD = """
    with open(f"{aw.__path__[0]}/py.typed", "a") as file:
        file.write("Changed.")
"""


def visit(page, url, first="None"):
    caller = Caller(page, url)
    caller.run(first)
    return caller.run(SEED)


def test_a_snapshot_serves_later_visits_until_it_is_damaged_or_stale(page, tmp_path, site, serve):
    url = serve(lay_out(tmp_path, site))

    first = visit(page, url, PRIVATE)
    assert page.evaluate(STORED) == [[True, None]]
    assert visit(page, url) == first

    page.evaluate(FLIP_ONE_BIT)
    after_damage = visit(page, url)
    after_upgrade = visit(page, url, NEW_BUILD)
    assert len({first, after_damage, after_upgrade}) == 3
    assert page.evaluate(STORED) == [[True, None]]


def test_workers_start_with_a_full_quota_or_no_cache_storage(page, tmp_path, site, serve):
    url = serve(lay_out(tmp_path, site))
    devtools = page.context.new_cdp_session(page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": url, "quotaSize": 2**20})

    visit(page, url)
    assert page.evaluate(STORED) == []

    page.add_init_script("delete window.caches")
    assert isinstance(visit(page, url, "assert not hasattr(js, 'caches')"), int)
