"""The cache where a deployment has taken something away."""

import pwd

import pytest

from tilework.runtime import cache


def test_a_user_with_no_home_goes_without(monkeypatch, tmp_path):
    for variable in ("TILEWORK_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    cache.store(key := cache.key("kernel", "homeless"), [b"code"])
    assert (cache.load(key), list(tmp_path.iterdir())) == (None, [])
    with pytest.raises(OSError, match="set TILEWORK_CACHE"):
        cache.folder()


def test_an_upgrade_changes_the_keys_where_only_bytecode_is_kept(monkeypatch, tmp_path):
    def version_with(name, contents):
        (tmp_path / name).write_bytes(contents)
        return cache._compiler_version.__wrapped__()

    (tmp_path / "__pycache__").mkdir()
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "runtime" / "cache.pyc"))
    assert version_with("ops.pyc", b"1") != version_with("ops.pyc", b"2") == version_with("__pycache__/x.pyc", b"3")
