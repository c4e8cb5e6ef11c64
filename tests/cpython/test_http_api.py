"""The manager's HTTP API. Unless a test starts its own, the manager is mounted under a prefix."""

import http.client
import json
import signal
import threading
from datetime import UTC, datetime, timedelta
from urllib.parse import quote, urlsplit

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from processes import wait_until
from prometheus_client.parser import text_string_to_metric_families

import anyworker as aw
from anyworker.queue.client import create_token
from anyworker.server import counters
from anyworker.server.access import ACTIONS, Keeper
from anyworker.server.request_filter import MAX_BODY_BYTES
from anyworker.stores.records import Claim, Event, JobOptions, Lease, Settlement
from anyworker.stores.requests import AddJobs, SettleAndClaim, UpdateJob
from anyworker.stores.urls import open_store
from tools.manager_server import ONE_PER_PATH, TOKEN, ManagerServer
from tools.redis_server import RedisServer

LISTED_ORIGIN = "https://listed.example"
JOBS = "/api/queues/q/jobs"
ACTIONS_BY_REQUEST = {
    "POST /api/publisher/prod:app": {"publish"},
    "GET /api/queues/q": {"add", "work"},
    f"POST {JOBS}": {"add"},
    f"GET {JOBS}/1": {"add", "work"},
    f"POST {JOBS}/1/signals/approval": {"signal"},
    **{f"{method} {JOBS}?state=bad": set() for method in ("GET", "DELETE")},
    **{f"POST {JOBS}/1/{action}": set() for action in ("cancel", "retry")},
    **{f"POST /api/queues/q/{action}": set() for action in ("pause", "resume")},
    **{f"GET {path}": set() for path in ("/api/queues", "/api/workers", "/metrics")},
    f"DELETE {JOBS}/1": set(),
}

sign = Keeper(TOKEN).sign


class Api:
    def __init__(self, url):
        self.url = url

    def send(self, request, body=None, token=TOKEN, **headers):
        method, path = request.split()
        url = urlsplit(self.url)
        if token:
            headers["Authorization"] = f"Bearer {token}"
        connection = http.client.HTTPConnection(url.netloc)
        try:
            connection.request(
                method, url.path + path, json.dumps(body) if isinstance(body, dict) else body, headers
            )
            response = connection.getresponse()
            response.body = response.read().decode()
        finally:
            connection.close()
        return response

    def get_status(self, *arguments, **options):
        response = self.send(*arguments, **options)
        if response.status != 200:
            assert json.loads(response.body).keys() == {"ok", "error"}
        return response.status

    def __call__(self, *arguments, **options):
        reply = json.loads(self.send(*arguments, **options).body, parse_constant=pytest.fail)
        assert reply["ok"], reply
        return reply["data"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ManagerServer(tmp_path_factory.mktemp("manager"), ONE_PER_PATH, [LISTED_ORIGIN]) as server:
        yield server
    assert "Traceback" not in server.log.read_text()


@pytest.fixture
def api(server):
    return Api(f"{server.url}/{create_token()}")


def quote_name(name):
    return quote(name, safe="", errors="surrogatepass")


def test_each_route_checks_the_token_before_anything_else(api):
    tokens = {action: sign([action], 600) for action in ACTIONS}
    other_scope_token = sign(["admin"], 600, ["other"], ["other:*"])
    for request, allowed in ACTIONS_BY_REQUEST.items():
        body = "{" if request.startswith("POST") else None
        assert [api.get_status(request, body, token) for token in (None, "wrong", "ü")] == [401] * 3
        accepted = {action for action, token in tokens.items() if api.get_status(request, body, token) != 403}
        assert accepted == {"admin", *allowed}, request
        assert (api.get_status(request, body, other_scope_token) == 403) == (
            "/q/" in f"{request}/" or "prod" in request
        )
    assert api.get_status(f"GET /api/queues?token={TOKEN}&access_token={TOKEN}", token=None) == 401
    unsent_body_headers = {"Content-Length": "1000"}
    assert api.send(f"POST {JOBS}", token=None, **unsent_body_headers).headers["WWW-Authenticate"] == "Bearer"


def test_other_origins_are_refused_unless_listed(api):
    own_origin = api.url.rpartition("/")[0]
    statuses = [
        api.get_status("GET /api/queues", Origin=each)
        for each in (own_origin, LISTED_ORIGIN, f"{LISTED_ORIGIN}.evil", "null")
    ]
    assert statuses == [200, 200, 403, 403]
    preflight_headers = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    for response in (
        api.send(f"OPTIONS {JOBS}", token=None, Origin=LISTED_ORIGIN, **preflight_headers),
        api.send(f"GET {JOBS}", token=None, Origin=LISTED_ORIGIN),
    ):
        assert response.headers["Access-Control-Allow-Origin"] == LISTED_ORIGIN


async def test_the_publisher_adds_fields_that_the_body_cannot_overwrite_and_sends_once(api):
    async with aw.Bus(api.url, token=TOKEN) as bus, bus.subscribe("prod:webapp") as messages:
        sent = api("POST /api/publisher/prod:webapp:users:1:2", {"n": 1, "env": "x", "createdAt": "x"})
        short = api("POST /api/publisher/prod:webapp", {"resourceKey": "x"})
        first, second = await anext(messages), await anext(messages)
    assert (first.channel, first.data, second.data) == ("prod:webapp:users:1:2", sent, short)
    assert datetime.fromisoformat(sent.pop("createdAt")).utcoffset() == timedelta(0)
    assert sent == {"n": 1, "env": "prod", "appName": "webapp", "resourceName": "users", "resourceKey": "1:2"}
    assert short["resourceKey"] is None
    assert [api.get_status(f"POST /api/publisher/{each}", {}) for each in ("prod", "prod:", ":app")] == [
        400
    ] * 3


@pytest.mark.parametrize("name", ["plain", "a/jobs/b %2F?#\0ü\ud800"])
def test_a_job_is_added_cancelled_retried_and_removed(api, name):
    job = f"{(queue := f'/api/queues/{quote_name(name)}')}/jobs/{quote_name(name)}"
    fields = {"type": name, "id": name, "data": [{"$bytes": "AP8="}, name], "priority": 2}
    added = api(f"POST {queue}/jobs", fields | {"delay": 600})
    assert added == api(f"GET {job}") == added | fields | {"state": "delayed"}
    with aw.Queue(name, api.url, token=TOKEN) as same_queue:
        assert same_queue.get(name).result().data == [b"\0\xff", name]
    actions = "retry", "cancel", "cancel", "retry"
    assert [api.get_status(f"POST {job}/{action}") for action in actions] == [409, 200, 409, 200]
    assert api(f"GET {queue}")["waiting"] == 1
    assert [each["name"] for each in api("GET /api/queues")] == [name]
    assert api.get_status("GET /metrics") == 200
    assert [api.get_status(f"{method} {job}") for method in ("DELETE", "DELETE", "GET")] == [200, 404, 404]


def test_pages_are_small_and_continue_after_a_removed_job(api):
    for index in range(3):
        api(f"POST {JOBS}", {"type": "t", "id": str(index), "data": "x" * 100_000})
    assert len(api.send(f"GET {JOBS}?state=waiting").body) < 1000
    first = api(f"GET {JOBS}?state=waiting&limit=2")
    api(f"DELETE {JOBS}/1")
    second = api(f"GET {JOBS}?state=waiting&limit=2&after={first['next']}")
    assert ([job["id"] for job in first["jobs"] + second["jobs"]], second["next"]) == (["0", "1", "2"], None)
    assert api.get_status(f"DELETE {JOBS}") == 400
    assert api(f"DELETE {JOBS}?state=waiting") == 2


def test_bad_and_oversized_bodies_add_nothing(api):
    datas = ["NaN", "1e999", "9" * 5000, '{"$bytes":1}', '{"$dict":1}', "[" * 101 + "]" * 101, "[" * 500_000]
    bodies = [b"", b"[]", b"\xff", {}, {"type": "progress"}, {"type": "t", "dealy": 1}]
    bodies += [{"type": "t", option: 10**400} for option in ("delay", "priority", "timeout", "id")]
    for body in bodies + [f'{{"type":"t","data":{data}}}' for data in datas]:
        assert api.get_status(f"POST {JOBS}", body) == 400, str(body)[:80]
    assert api.get_status(f"POST {JOBS}", b" " * (MAX_BODY_BYTES + 1)) == 413
    assert api.get_status(f"POST {JOBS}", iter([b" " * MAX_BODY_BYTES, b" "])) == 413
    assert api.get_status(f"GET {JOBS}/{'x' * 1025}") == 400
    assert api("GET /api/queues") == []


def test_damaged_records_are_shown_as_valid_json(api):
    store, deep = open_store(api.url, TOKEN), "[" * 400 + "]" * 400
    datas = ["{", "[Infinity]", deep, "[" * 100_000, '{"$dict":[[1,2]]}']
    errors = ["not JSON", deep, "NaN", f'{{"message":"{"x" * 9999}"}}', '{"traceback":{"\\ud800":1}}']
    data_by_id = {str(index): data for index, data in enumerate(datas)}
    store.submit(AddJobs("q", JobOptions("t", headers='{"h":NaN}'), data_by_id)).result()
    store.submit(SettleAndClaim("q", claim=Claim("token", None, 10, 60_000))).result()
    for job_id, error in zip(data_by_id, errors, strict=True):
        store.submit(UpdateJob("q", Lease(job_id, "token"), progress='[NaN,"x",{}]'))
        store.submit(SettleAndClaim("q", [Settlement(job_id, "token", "fail", error=error)])).result()
    summaries = api(f"GET {JOBS}?state=failed")["jobs"]
    assert len(json.dumps(summaries)) < 4000
    assert len(summaries) == len(datas)
    for job in (api(f"GET {JOBS}/{summary['id']}") for summary in summaries):
        assert "$unreadable" in job["data"] if job["data"] else "cannot be read" in job["errors"][-1]


def test_a_body_may_have_any_json_whitespace_and_a_byte_order_mark(api):
    for body in '{"type": "t"}\n', ' \t{\r\n "type": "t"\r\n}\r\n', '\ufeff{"type": "t"}':
        assert api(f"POST {JOBS}", body.encode())["type"] == "t"
        assert api("POST /api/publisher/prod:shop", body.encode())["type"] == "t"


def test_a_job_is_added_with_a_concurrency_key_and_headers(api):
    fields = {"type": "t", "id": "1", "concurrency_key": "user/1", "headers": {"trace": "abc"}}
    added = api(f"POST {JOBS}", fields)
    assert added == api(f"GET {JOBS}/1") == added | fields | {"parent_id": None}


def test_a_job_shows_its_times_and_its_run_count(api):
    added = api(f"POST {JOBS}", {"type": "t", "id": "1"})
    assert (added["started_at"], added["finished_at"], added["run_count"]) == (None, None, 0)
    with aw.Queue("q", api.url, token=TOKEN) as queue, aw.Worker() as worker:
        worker.register("t", lambda job: None)
        worker.start(queue).result()
        queue.get("1").result().wait().result()
    job = api(f"GET {JOBS}/1")
    times = [datetime.fromisoformat(job[f"{name}_at"]) for name in ("created", "due", "started", "finished")]
    assert times == sorted(times)
    assert abs(datetime.now(UTC) - times[0]) < timedelta(minutes=1)
    assert (job["created_at"], job["run_count"]) == (added["created_at"], 1)


@pytest.fixture
def suspended_job(api):
    """A workflow with the id "1", which returns the value of its signal."""
    with aw.Queue("q", api.url, token=TOKEN) as queue, aw.Worker() as worker:

        @queue.workflow
        async def wait_for_approval():
            return await aw.wait_for_signal("approval/ü")

        worker.register(wait_for_approval)
        job = wait_for_approval.options(id="1").enqueue().result()
        worker.start().result()
        wait_until(lambda: queue.get("1").result().state == "delayed")
        yield job


@pytest.mark.parametrize(
    ("body", "expected"),
    [(b"false", False), (b"", None), ({"by": [{"$bytes": "AP8="}]}, {"by": [b"\0\xff"]})],
)
def test_the_body_of_a_signal_is_the_value_that_the_workflow_receives(api, suspended_job, body, expected):
    api(f"POST {JOBS}/1/signals/{quote_name('approval/ü')}", body, sign(["signal"], 600, ["q"]))
    assert suspended_job.wait().result(20) == expected


def test_a_signal_gets_404_for_an_unknown_job_and_409_for_a_finished_one(api):
    api(f"POST {JOBS}", {"type": "t", "id": "1"})
    api(f"POST {JOBS}/1/cancel")
    assert [api.get_status(f"POST {JOBS}/{job_id}/signals/approval") for job_id in "21"] == [404, 409]


def test_a_signal_with_a_bad_body_gets_400(api):
    api(f"POST {JOBS}", {"type": "t", "id": "1"})
    for body in b"yes", b"NaN", b"\xff", "[" * 101 + "]" * 101:
        assert api.get_status(f"POST {JOBS}/1/signals/approval", body) == 400, body


def test_a_workflow_that_waits_with_no_timer_is_delayed_with_no_due_time(api, suspended_job):
    first = api(request := f"GET {JOBS}?state=delayed&limit=1")
    for job in first["jobs"][0], api(f"GET {JOBS}/1"):
        assert (job["state"], job["due_at"]) == ("delayed", None)
    assert api(f"{request}&after={first['next']}")["jobs"] == []


def test_a_suspended_workflow_is_not_listed_among_its_workers_jobs(api, suspended_job):
    wait_until(lambda: [worker["running"] for worker in api("GET /api/workers")] == [0])


def test_a_listing_is_filtered_by_type_and_paged_newest_first(api):
    for index, job_type in enumerate(["a/b", "other", "a/b", "a/b"]):
        api(f"POST {JOBS}", {"type": job_type, "id": str(index)})
    first = api(request := f"GET {JOBS}?state=waiting&type=a/b&order=newest&limit=2")
    second = api(f"{request}&after={first['next']}")
    assert [[job["id"] for job in page["jobs"]] for page in (first, second)] == [["3", "2"], ["0"]]


def test_queues_workers_and_metrics_show_only_what_the_token_is_for(api):
    has_started, may_finish = threading.Event(), threading.Event()
    worker = aw.Worker()
    worker.register("a type", lambda job: has_started.set() or may_finish.wait(50))
    api("POST /api/queues/other/pause")
    with aw.Queue("q", api.url, token=TOKEN) as queue, worker:
        queue.schedule("report", cron="0 0 29 2 *").result()
        job = queue.add("a type", id="a job").result()
        assert [(each["name"], each["paused"]) for each in api("GET /api/queues")] == [
            ("other", True),
            ("q", False),
        ]
        worker.start(queue).result()
        has_started.wait(50)
        [listed_worker] = api("GET /api/workers")
        assert listed_worker == listed_worker | {
            "address": "127.0.0.1",
            "queue": "q",
            "types": ["a type"],
            "jobs": ["a job"],
        }
        assert api("GET /api/workers", token=sign(["admin"], 600, ["other"])) == []
        may_finish.set()
        job.wait().result()
        text = api.send("GET /metrics", token=sign(["admin"], 600, ["q"])).body
    families = text_string_to_metric_families(text)
    samples = {
        (name, *labels.values()) for each in families for name, labels, n, *_ in each.samples if n == 1
    }
    assert samples >= {
        ("anyworker_jobs", "q", "completed"),
        ("anyworker_events_total", "completed", "q"),
        ("anyworker_workers", "q"),
    }
    assert "other" not in text
    api("POST /api/queues/other/resume")
    assert not any(each["paused"] for each in api("GET /api/queues"))


async def test_counting_stops_when_the_totals_are_no_longer_read(monkeypatch):
    store = open_store(f"memory://{create_token()}")
    event_counters, events = counters.EventCounters(store), [Event("completed", "1", "t")]
    await event_counters.read_totals("q")
    store.deliver_to_queue("q", events)
    monkeypatch.setattr(counters, "IDLE_TIMEOUT_SECONDS", -1)
    assert (await event_counters.read_totals("q"))["completed"] == 1
    store.deliver_to_queue("q", events)
    assert not store.listeners


def test_a_store_that_is_down_or_hangs_gives_503(tmp_path):
    redis = RedisServer(tmp_path, "--requirepass", "secret")
    with ManagerServer(tmp_path, redis.url.replace("//", "//:secret@")) as server:
        api = Api(server.url)
        for request in f"POST {JOBS}", "POST /api/publisher/a:b", "GET /metrics", "GET /health":
            refusal = api.send(request, {"type": "t"})
            assert refusal.status == 503
            assert "secret" not in refusal.body
        with redis:
            assert api(f"POST {JOBS}", {"type": "t", "id": "a/\nb"}) == api(f"GET {JOBS}/a%2F%0Ab")
            assert api.get_status("GET /health", token=None) == 200
            redis.process.send_signal(signal.SIGSTOP)
            assert api.get_status("GET /health", token=None) == 503


def test_a_managers_wrong_redis_password_is_an_outage_to_its_clients(tmp_path):
    with (
        RedisServer(tmp_path, "--requirepass", "secret") as redis,
        ManagerServer(tmp_path, redis.url.replace("//", "//:wrong@")) as server,
        aw.Queue("q", server.url, token=TOKEN) as queue,
    ):
        assert Api(server.url).get_status("GET /api/queues/q") == 503
        for promise in queue.counts(), queue.on("completed", print):
            with pytest.raises(aw.StoreUnavailable, match="503"):
                promise.result()


def test_no_generated_request_gives_a_server_error(api):
    schema = schemathesis.openapi.from_dict(json.loads(api.send("GET /openapi.json").body))
    modes, statuses = schemathesis.GenerationMode, set()
    for operation in (result.ok() for result in schema.get_all_operations()):
        takes_input = operation.body or operation.query
        for mode in modes if takes_input else [modes.POSITIVE]:

            @settings(
                max_examples=15 if takes_input else 5,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            )
            @given(operation.as_strategy(mode))
            def send(case):
                status = case.call(api.url, headers={"Authorization": f"Bearer {TOKEN}"}).status_code
                statuses.add(status)
                assert status < 500

            send()
    assert statuses >= {200, 400, 404}
