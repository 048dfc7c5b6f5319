import pytest

from k3_plugin import K3Error
from k3_plugin.cache.settings import CacheSettings, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8GB", 8 * 10**9),
        ("1.5 TiB", 3 * 2**39),
        ("512m", 512 * 10**6),
        ("2Gi", 2**31),
        (" 70000 b", 70000),
    ],
)
def test_sizes(text, size):
    assert parse_size(text, "X") == size


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("K3_CACHE_DISK", "1,5GB", "is not a size"),
        ("K3_CACHE_DISK", "-3GB", "is not a size"),
        ("K3_CACHE_DISK", "100", "Give a unit"),
        ("K3_CACHE_RAM", "lots", "is not a size"),
        ("K3_CACHE_TIMEOUT", "nan", "seconds above 0"),
        ("K3_CACHE_METRICS", "http://0.0.0.0:9731", "must be a port"),
        ("K3_CACHE_METRICS", "70000", "must be a port"),
        ("K3_CACHE_SECRET", "hunter2", "at least 16 characters"),
        ("K3_CACHE_REMOTE", "http://:hunter2@cache", "is not valid"),
        ("K3_CACHE_REMOTE", "valkey://:hunter2/x@cache", "percent-encoded"),
        ("K3_CACHE_REMOTE", "s3://key:hunter2@bucket", "must not hold S3 keys"),
        ("K3_CACHE_REMOTE", "valkey://:hunter2@cache#tuned", "no use for what follows #"),
        ("K3_CACHE_REMOTE", "s3://bucket/k3?prefix=tuned", r"no use for what follows \?"),
        ("K3_CACHE_DIR", f"{__file__}/below", "is a file"),
    ],
)
def test_a_bad_value_names_its_variable_and_shows_no_password(
    monkeypatch, tmp_path, variable, value, expected
):
    monkeypatch.setenv("K3_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv(variable, value)
    with pytest.raises(K3Error, match=f"^{variable}.*{expected}") as error:
        CacheSettings.from_environment()
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "address"),
    [("80", ("127.0.0.1", 80)), ("0.0.0.0:81", ("0.0.0.0", 81)), (" [::]:82", ("::", 82))],
)
def test_the_metrics_address(monkeypatch, tmp_path, text, address):
    monkeypatch.setenv("K3_CACHE_METRICS", text)
    assert CacheSettings.from_environment(str(tmp_path)).metrics_address == address


def test_only_a_folder_turns_it_on(monkeypatch, tmp_path):
    monkeypatch.setenv("K3_CACHE_DIR", " ")
    monkeypatch.setenv("K3_CACHE_RAM", "0")
    assert CacheSettings.from_environment() is None
    assert CacheSettings.from_environment(str(tmp_path)) == CacheSettings(tmp_path, ram_bytes=0)
    monkeypatch.setenv("K3_CACHE_REMOTE", "redis://cache")
    with pytest.raises(K3Error, match="K3_CACHE_REMOTE needs K3_CACHE_DIR"):
        CacheSettings.from_environment()
