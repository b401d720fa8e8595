import http.client
import ssl
from contextlib import closing

import psutil
import pytest
import trustme

from prefix_router.config.loader import load_config
from prefix_router.config.yaml_reader import ConfigError
from prefix_router.server.settings import LiveSettings
from prefix_router.server.tls import DEBOUNCE_POLLS, RETRY_POLLS, Certificate
from tests.support.fake_engine import wait_for_log

CERTIFICATE_AUTHORITY = trustme.CA()
TLS_FILES = {"cert": "live/cert.pem", "key": "live/key.pem"}
LOAD_FAILURE_LOG = "The last good certificate stays in use"


def issue_certificate(directory, name, key_type=trustme.KeyType.ECDSA):
    """Writes a key pair to a new directory, and swaps a symlink to it as Kubernetes and certbot do."""
    pair = CERTIFICATE_AUTHORITY.issue_cert("127.0.0.1", common_name=name, key_type=key_type)
    (directory / name).mkdir()
    pair.cert_chain_pems[0].write_to_path(directory / name / "cert.pem")
    pair.private_key_pem.write_to_path(directory / name / "key.pem")
    (directory / "next").symlink_to(name)
    (directory / "next").replace(directory / "live")


def open_connection(router):
    context = ssl.create_default_context()
    CERTIFICATE_AUTHORITY.configure_trust(context)
    return closing(http.client.HTTPSConnection("127.0.0.1", router.port, context=context))


def fetch_common_name(connection):
    connection.request("GET", "/health")
    assert connection.getresponse().read() == b'{"status":"ok"}'
    return dict(field for (field,) in connection.sock.getpeercert()["subject"])["commonName"]


def fetch_common_name_on_new_connection(router):
    with open_connection(router) as connection:
        return fetch_common_name(connection)


def test_new_connections_use_a_renewed_certificate_but_never_an_invalid_one(
    start_fast_router, replica_entries, tmp_path
):
    issue_certificate(tmp_path, "first", trustme.KeyType.RSA)
    router = start_fast_router(replica_entries[:1], tls=TLS_FILES, ready_path=None)
    wait_for_log(router, "Listening on https")
    with open_connection(router) as existing_connection:
        assert fetch_common_name(existing_connection) == "first"
        issue_certificate(tmp_path, "second")
        wait_for_log(router, "new connections get it")
        assert (fetch_common_name_on_new_connection(router), fetch_common_name(existing_connection)) == (
            "second",
            "first",
        )

    cert, key = (tmp_path / path for path in TLS_FILES.values())
    valid_pem, mismatched_pem = cert.read_bytes(), (tmp_path / "first/cert.pem").read_bytes()
    for error_count, content in enumerate([b"", valid_pem[:-200], mismatched_pem], 1):
        cert.write_bytes(content)
        wait_for_log(router, LOAD_FAILURE_LOG, error_count)
        assert fetch_common_name_on_new_connection(router) == "second"
    key.unlink()
    wait_for_log(router, "A tls file cannot be read")
    router.update_config(replicas=replica_entries[1:])
    wait_for_log(router, "Replica b")
    assert fetch_common_name_on_new_connection(router) == "second"

    key.write_bytes((tmp_path / "first/key.pem").read_bytes())
    wait_for_log(router, "new connections get it", 2)
    assert fetch_common_name_on_new_connection(router) == "first"


def test_replacement_worker_uses_the_last_valid_certificate(
    start_fast_router, start_redis, replica_entries, tmp_path
):
    issue_certificate(tmp_path, "first")
    router = start_fast_router(
        replica_entries, tls=TLS_FILES, ready_path=None, workers=2, redis=start_redis().url
    )
    wait_for_log(router, "Listening on https", 2)
    (tmp_path / TLS_FILES["key"]).write_text("")
    wait_for_log(router, LOAD_FAILURE_LOG)
    for worker in psutil.Process(router.process.pid).children():
        worker.kill()
    wait_for_log(router, "Listening on https", 4)
    assert fetch_common_name_on_new_connection(router) == "first"


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "router.yaml"
    path.write_text(f"replicas: [gpu:8000]\ntls: {TLS_FILES}")
    return load_config(path)


@pytest.fixture
def certificate(config, tmp_path):
    issue_certificate(tmp_path, "first")
    return Certificate(config.tls.cert, config.tls.key)


def test_partially_written_chain_is_not_loaded(certificate):
    assert not any(certificate.poll_files() for _ in range(20))
    for _ in range(3):
        CERTIFICATE_AUTHORITY.cert_pem.write_to_path(certificate.cert_path, append=True)
        assert not any(certificate.poll_files() for _ in range(DEBOUNCE_POLLS))
    assert sum(certificate.poll_files() for _ in range(20)) == 1


def test_failed_load_is_retried(certificate):
    certificate.key_path.write_text("")
    for poll_count in DEBOUNCE_POLLS, RETRY_POLLS - 1:
        assert not any(certificate.poll_files() for _ in range(poll_count))
        with pytest.raises(ConfigError):
            certificate.poll_files()


def test_startup_fails_with_a_missing_or_invalid_key_pair(config, tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        LiveSettings(config, None)
    issue_certificate(tmp_path, "first")
    config.tls.key.write_text("")
    with pytest.raises(ConfigError, match="must be PEM"):
        LiveSettings(config, None)
