import subprocess

import pytest

import anyworker as aw
from tools.redis_deployments import Sentinel
from tools.redis_server import RedisServer, free_port


def create_tls_settings(directory, subject_name):
    """For a server on a free port, with a new certificate that is also the trusted one."""
    key, certificate = directory / "key.pem", directory / "certificate.pem"
    request = f"openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName={subject_name}"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    files = {"tls-key-file": key, "tls-cert-file": certificate, "tls-ca-cert-file": certificate}
    return files | {"tls-port": free_port(), "tls-auth-clients": "no", "tls-replication": "yes"}


def create_server(directory, settings):
    return RedisServer(
        directory, *[text for name, value in settings.items() for text in (f"--{name}", value)]
    )


def get_url(scheme, settings, path=""):
    return f"{scheme}://127.0.0.1:{settings['tls-port']}{path}?ssl_ca_certs={settings['tls-cert-file']}"


def serve_tls(directory, subject_name):
    with create_server(directory, settings := create_tls_settings(directory, subject_name)):
        yield get_url("rediss", settings)


def run_one_job(url, data):
    with aw.Queue(store=url) as queue, aw.Worker() as worker:
        worker.register("t", lambda job: job.data)
        worker.start(queue).result()
        queue.add("t").result()
        return queue.add("t", data).result().wait().result()


@pytest.fixture(scope="module")
def matching_url(tmp_path_factory):
    yield from serve_tls(tmp_path_factory.mktemp("tls"), "IP:127.0.0.1")


@pytest.fixture(scope="module")
def mismatched_url(tmp_path_factory):
    yield from serve_tls(tmp_path_factory.mktemp("tls"), "DNS:other.test")


def test_a_large_job_runs_over_tls(matching_url):
    assert run_one_job(matching_url, "x" * 5_000_000) == "x" * 5_000_000


def test_a_job_runs_on_a_cluster_over_tls(tmp_path):
    settings = create_tls_settings(tmp_path, "IP:127.0.0.1")
    settings |= {"cluster-enabled": "yes", "cluster-port": free_port(), "tls-cluster": "yes"}
    with create_server(tmp_path, settings) as server:
        server.execute("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        assert run_one_job(get_url("rediss+cluster", settings), 1) == 1


def test_a_job_runs_behind_a_sentinel_over_tls(tmp_path):
    settings = create_tls_settings(tmp_path, "IP:127.0.0.1")
    sentinel_settings = settings | {"tls-port": free_port()}
    lines = [f"{name} {value}" for name, value in sentinel_settings.items()]
    lines.append(f"sentinel monitor jobs 127.0.0.1 {settings['tls-port']} 1")
    with create_server(tmp_path, settings), Sentinel(tmp_path, lines):
        assert run_one_job(get_url("rediss+sentinel", sentinel_settings, "/jobs"), 1) == 1


def test_an_untrusted_certificate_is_rejected(matching_url):
    url, _, _ = matching_url.partition("?")
    with aw.Queue(store=url) as queue, pytest.raises(aw.StoreError, match="certificate verify failed"):
        queue.add("t").result()


@pytest.mark.parametrize(("suffix", "path"), [("", ""), ("+cluster", ""), ("+sentinel", "/jobs")])
def test_a_certificate_for_another_host_name_is_rejected(mismatched_url, suffix, path):
    url = mismatched_url.replace("://", f"{suffix}://").replace("?", f"{path}?")
    with aw.Queue(store=url) as queue, pytest.raises(aw.StoreError, match="mismatch"):
        queue.add("t").result()


@pytest.mark.parametrize("option", ["ssl_check_hostname=false", "ssl_cert_reqs=none"])
def test_the_url_can_disable_the_host_name_check(mismatched_url, option):
    with aw.Queue(store=f"{mismatched_url}&{option}") as queue:
        assert queue.add("t").result().state == "waiting"
