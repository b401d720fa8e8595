import codecs
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefix_router.config.addresses import Address
from prefix_router.config.loader import load_config, parse_config
from prefix_router.config.schema import Config
from prefix_router.config.yaml_reader import ConfigError
from prefix_router.server.settings import is_valid_redis_url
from tests.support import ROOT

VALID_YAML = """\
policy: ring
max_hold: 2.5
api_keys: [abc]
replicas:
  - http://gpu-1:8000
  - url: http://gpu-2:8000
    name: café
    weight: 2
    drain: true
"""
MINIMAL_YAML = "replicas: [gpu:8000]\n"


def parse_yaml(text):
    content = text if isinstance(text, bytes) else text.encode()
    return parse_config(content, Path("r.yaml"), is_valid_redis_url)


def test_valid_file_is_parsed():
    config = parse_yaml(VALID_YAML)
    assert (config.policy, config.max_hold, config.api_keys) == ("ring", 2.5, ("abc",))
    second = config.replicas[1]
    assert (second.url, second.name, second.weight, second.drain) == ("http://gpu-2:8000", "café", 2, True)


def test_listeners_default_to_loopback():
    config = parse_yaml(MINIMAL_YAML)
    assert (config.listen, config.admin_listen) == (Address("127.0.0.1", 8080), Address("127.0.0.1", 9080))
    assert parse_yaml(MINIMAL_YAML + "listen: 9000").listen == Address("127.0.0.1", 9000)


def test_example_file_uses_the_defaults():
    config = load_config(ROOT / "config/router.yaml")
    assert config == Config(config.replicas)


def test_docs_list_every_setting():
    docs = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in Config.__dataclass_fields__ if f"| `{key}` |" not in docs] == []


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + VALID_YAML.encode(),
        VALID_YAML.encode("utf-16"),
        VALID_YAML.replace("\n", "\r\n"),
        VALID_YAML.replace("\n", "  \n\n"),
        VALID_YAML.rstrip(),
        f"---\n{VALID_YAML}...\n",
        VALID_YAML.replace("2.5", '"2.5"').replace(": 2\n", ": '2'\n").replace("true", '"Yes"'),
        VALID_YAML.replace("2.5", "2.5s").replace("ring", "Ring").replace("[abc]", "abc"),
    ],
)
def test_encoding_and_formatting_do_not_change_the_config(content):
    assert parse_yaml(content) == parse_yaml(VALID_YAML)


@pytest.mark.parametrize(
    "url",
    ["gpu:8000", "http://gpu:8000/", "http://gpu:8000/v1", "GPU:8000/v1/", "gpu:8000/v1/chat/completions"],
)
def test_equivalent_urls_have_the_same_canonical_url_and_name(url):
    assert parse_yaml(f"replicas: ['{url}']").replicas == parse_yaml("replicas: ['http://gpu:8000']").replicas


def test_base_path_and_ipv6_address_are_preserved():
    config = parse_yaml("replicas: ['https://gate:443/llama/v1', '[::1]:8000']")
    assert [replica.url for replica in config.replicas] == ["https://gate/llama", "http://[::1]:8000"]


def test_string_fields_skip_implicit_yaml_typing():
    (replica,) = parse_yaml("replicas: [{url: 'gpu:8000', name: no, api_key: 0123}]").replicas
    assert (replica.name, replica.api_key) == ("no", "0123")


def test_variables_and_merge_keys_are_expanded(monkeypatch):
    monkeypatch.setenv("KEY", "from-env\n")
    config = parse_yaml("""
replicas:
  - &first {url: "${HOST:-gpu}:1", api_key: "${KEY}"}
  - {<<: *first, url: "gpu:2"}
""")
    assert [(r.url, r.api_key) for r in config.replicas] == [(f"http://gpu:{n}", "from-env") for n in (1, 2)]


@pytest.mark.parametrize(
    ("text", "line", "expected_message"),
    [
        ("", 1, "the file is empty"),
        ("policy: ring", 1, "`replicas` is missing"),
        ("replicas: []", 1, "List at least one"),
        ("replicas:\n", 1, "is empty"),
        (MINIMAL_YAML + "polcy: ring", 2, "Did you mean `policy`?"),
        (MINIMAL_YAML + "policy: round-robbin", 2, "Did you mean `round_robin`?"),
        (MINIMAL_YAML + "policy: ring\npolicy: prefix", 3, "already set on line 2"),
        (MINIMAL_YAML + "max_hold: 2,5", 2, "must be a number"),
        (MINIMAL_YAML + "max_hold: .nan", 2, "must be a number"),
        (MINIMAL_YAML + "slo: {ttft: 0}", 2, "must be a number from 0.0001 to 86400"),
        (MINIMAL_YAML + "slo: {tpot: 50ms}", 2, "must be a number"),
        (MINIMAL_YAML + "slo: {tfft: 1}", 2, "Did you mean `ttft`"),
        (MINIMAL_YAML + "on_max_hold: rejects", 2, "reject"),
        (MINIMAL_YAML + "tenants: {a: {api_keys: k, priority: 0.5}}", 2, "must be a whole number"),
        (MINIMAL_YAML + "tenants: {a: {api_keys: k, weight: 0}}", 2, "must be a number"),
        (MINIMAL_YAML + r'record: "C:\U20270104"', 2, "Use single quotes"),
        (MINIMAL_YAML + r'record: "C:\Uface2027"', 2, "Use single quotes"),
        (MINIMAL_YAML + "workers: 2", 2, "needs `redis`"),
        (MINIMAL_YAML + "workers: 2.5", 2, "must be a whole number from 1 to 99"),
        (MINIMAL_YAML + "record: yes", 2, "record takes a directory"),
        (MINIMAL_YAML + "prices: {uncached: 1}", 2, "a lower `cached`"),
        (MINIMAL_YAML + "prices: {uncached: 1, cached: 2}", 2, "a lower `cached`"),
        (MINIMAL_YAML + "tenants: {acme: {}}", 2, "has no keys"),
        (MINIMAL_YAML + "tenants: {acme: {api_keys: []}}", 2, "has no keys"),
        ("replicas: [{url: 'gpu:1', rank: 1}]", 1, "unknown setting `rank`"),
        (r'replicas: [{url: "gpu:1", name: "a\ud800"}]', 1, "printable characters"),
        (MINIMAL_YAML + "redis: http://redis", 2, "Write redis://"),
        (MINIMAL_YAML + "redis: redis://redis/0?no_such=1", 2, "Write redis://"),
        (MINIMAL_YAML + "redis: redis://redis/cache", 2, "Write redis://"),
        (MINIMAL_YAML + "tenants: {acme: {api_keys: [k]}}", 2, "`salt_secret`"),
        (
            MINIMAL_YAML + "salt_secret: s\ntenants:\n  a: {api_keys: k}\n  b: {api_keys: k}",
            5,
            "keys of its own",
        ),
        (MINIMAL_YAML + "api_keys: ['${NO_SUCH_VARIABLE}']", 2, "NO_SUCH_VARIABLE is unset"),
        (MINIMAL_YAML + "api_keys: [${KEY}]", 2, "Put quotes around a variable"),
        (MINIMAL_YAML + "api_keys: [$KEY]", 2, "malformed variable"),
        (MINIMAL_YAML + "api_keys: []", 2, "Remove the line"),
        (MINIMAL_YAML + "api_keys:\n", 2, "is empty"),
        (MINIMAL_YAML + "admin_listen: 8080", 2, "the same address"),
        (MINIMAL_YAML + "tls: {cert: a.pem}", 2, "both `cert` and `key`"),
        (MINIMAL_YAML + "tls:\n  cert: a.pem\n  key: |\n    -----BEGIN\n    abc", 4, "key takes a path"),
        (MINIMAL_YAML + "cors_origins: [chat.example.com]", 2, "has a scheme"),
        (MINIMAL_YAML + "---\npolicy: ring", 3, "second document"),
        ("replicas: [127.0.0.1:8080]", 1, "the router's own address"),
        ("replicas:\n  - gpu:1\n  - http://gpu:1/v1", 3, "line 2 has this url"),
        ("replicas:\n  - gpu:1, gpu:2", 2, "for each replica"),
        ("replicas:\n  - http//gpu:1", 2, "must begin with http://"),
        ("replicas:\n  - url: gpu:1\n  - name: b", 3, "has no `url`"),
        ("replicas:\n  - url: gpu:1\n    wieght: 2", 3, "Did you mean `weight`?"),
        ("replicas:\n  - url: gpu:1\n    weight: 0", 3, "must be a number"),
        ("replicas:\n  - url: gpu:1\n    drain: maybe", 3, "true or false"),
        ("replicas:\n\t- gpu:1", 2, "Use spaces"),
        ("replicas:\n  - 'gpu:1\n  - gpu:2\n", 2, "quotes"),
        ("# caf\xe9\n".encode("latin-1") + MINIMAL_YAML.encode(), 1, "Save the file as UTF-8"),
    ],
)
def test_error_message_has_the_line_number_and_the_fix(text, line, expected_message):
    with pytest.raises(ConfigError) as error:
        parse_yaml(text)
    assert str(error.value).startswith(f"r.yaml, line {line}: ")
    assert expected_message in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        "replicas: ['http://me:S3cr3t-9@gpu:1']",
        MINIMAL_YAML + "redis: redis://:S3cr3t-9/x@host",
        MINIMAL_YAML + "api_keys: ['S3cr3t-9 x']",
        MINIMAL_YAML + "api_keys: [*S3cr3t-9]",
        MINIMAL_YAML + "S3cr3t-9: 1",
        MINIMAL_YAML + "policy: S3cr3t-9",
        MINIMAL_YAML + "workers: S3cr3t-9",
        MINIMAL_YAML + "tenants: {S3cr3t-9: 1}",
    ],
)
def test_error_message_never_quotes_a_secret(text):
    with pytest.raises(ConfigError) as error:
        parse_yaml(text)
    assert "s3cr3t" not in str(error.value).lower()


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.integers(0, len(VALID_YAML)),
    st.integers(0, 12),
    st.text("\n\t -:[]{}&*!?#'\"%@|>$<0a\0\\", max_size=4),
)
def test_random_edit_gives_a_config_or_an_error_with_a_line_number(offset, deleted_count, inserted):
    try:
        assert parse_yaml(VALID_YAML[:offset] + inserted + VALID_YAML[offset + deleted_count :]).replicas
    except ConfigError as error:
        assert str(error).startswith("r.yaml, line ")


def test_paths_resolve_from_the_config_directory_or_home():
    config = parse_config(
        MINIMAL_YAML.encode() + b"record: ~/t\ntls: {cert: c, key: ~/k}", Path("/etc/r.yaml")
    )
    assert (config.tls.cert, config.tls.key) == (Path("/etc/c"), Path.home() / "k")
    assert config.record == Path.home() / "t"


def test_missing_oversized_or_deeply_nested_file_is_rejected(tmp_path):
    path = tmp_path / "r.yaml"
    for content, expected_message in (
        (None, "cannot be read"),
        ("#" * 2**21, "limit of 1 MB"),
        ("- " * 2000, "nested"),
    ):
        if content:
            path.write_text(content)
        with pytest.raises(ConfigError, match=expected_message):
            load_config(path)
