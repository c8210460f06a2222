import pytest

from shapespec import dry_run
from shapespec.core.errors import UsageError
from shapespec.run.isolation.network.hosts import Host, is_among, read_hosts
from shapespec.run.isolation.network.messages import read_request


@pytest.mark.parametrize(
    ("given", "host", "is_allowed"),
    [
        ("Example.COM", Host("example.com", 443), True),
        ("https://example.com/path", Host("example.com", 443), True),
        ("example.com:80", Host("example.com", 443), False),
        ("example.com", Host("api.example.com", 443), False),
        ("*.example.com", Host("api.example.com", 443), True),
        ("*.example.com", Host("badexample.com", 443), False),
        ("localhost", Host("127.0.0.1", 80), True),
        ("127.0.0.1", Host("localhost", 80), True),
        ("[::1]:80", Host("::1", 80), True),
        ("::1", Host("::1", 80), True),
    ],
)
def test_which_hosts_a_flag_opens(given, host, is_allowed):
    assert is_among(host, read_hosts([given])) is is_allowed


@pytest.mark.parametrize("given", ["", "a b", "host:port", "http://", 80])
def test_what_is_no_host_is_refused(given):
    with pytest.raises(UsageError, match="no host to allow"):
        dry_run(int, allow_hosts=[given])


def test_the_settings_name_hosts_too(web, project):
    import urllib.request

    (project / "pyproject.toml").write_text(f'[tool.shapespec]\nallow-hosts = ["{web.host}"]')
    assert dry_run(lambda: urllib.request.urlopen(web.url, b"x")).held_back == [] != web.got


@pytest.mark.parametrize(
    ("line", "host", "only_reads"),
    [
        ("POST /api/datasets/a/b/paths-info/main", "huggingface.co", True),
        ("POST /api/models/gpt2/paths-info/main", "mirror.example", True),
        ("POST /api/models/a/b/commit/main", "huggingface.co", False),
        ("POST /api/models/a/b/branch/paths-info", "huggingface.co", False),
        ("POST /token", "oauth2.googleapis.com", True),
        ("POST /token", "example.com", False),
        ("OPTIONS /", "example.com", False),
    ],
)
def test_some_downloads_begin_with_a_post(line, host, only_reads):
    request = read_request(f"{line} HTTP/1.1\r\n\r\n".encode(), Host(host, 443))
    assert request.only_reads is only_reads
