"""Films are hashed once, and a remembered checksum never hides a change."""

import hashlib
import os
import time

import pytest

from kit.training import checksums as module
from kit.training.checksums import checksums


@pytest.fixture
def hashed(monkeypatch, tmp_path):
    files, sha256 = [], module.sha256
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(module, "SETTLED_SECONDS", 0.02)
    monkeypatch.setattr(module, "sha256", lambda path: files.append(path.name) or sha256(path))
    return files


def write(path, content):
    path.write_bytes(content)
    os.utime(path, (0, 0))
    time.sleep(0.03)
    return hashlib.sha256(content).hexdigest()


def test_only_a_changed_film_is_read_again_even_if_it_keeps_its_size_and_date(hashed, tmp_path):
    paths = [str(tmp_path / name) for name in ("jane_doe", "b", "missing", "jane_doe")]
    a, b = write(tmp_path / "jane_doe", b"one"), write(tmp_path / "b", b"two")
    assert checksums(paths) == checksums(paths) == [a, b, "", a]
    b = write(tmp_path / "b", b"six")
    assert checksums(paths) == checksums(paths) == [a, b, "", a]
    assert sorted(hashed) == ["b", "b", "jane_doe"]
    assert b"jane" not in (tmp_path / "cache/cxr-kit/checksums.sqlite").read_bytes()


def test_a_film_that_was_just_written_is_not_remembered(hashed, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "SETTLED_SECONDS", 60)
    expected = [write(tmp_path / "a", b"one")]
    assert checksums([str(tmp_path / "a")]) == checksums([str(tmp_path / "a")]) == expected
    assert hashed == ["a", "a"]


@pytest.mark.parametrize("spoiled", ["cache", "cache/cxr-kit/checksums.sqlite"])
def test_a_store_that_cannot_be_used_costs_only_time(spoiled, hashed, tmp_path):
    (tmp_path / spoiled).parent.mkdir(parents=True, exist_ok=True)
    write(tmp_path / spoiled, b"no database" * 20)
    expected = [write(tmp_path / "a", b"one")]
    assert checksums([str(tmp_path / "a")]) == expected
