"""A failed write names its file, a damaged file is never used, and a built model serves without writing."""

import errno
import resource
import shutil
from contextlib import contextmanager

import pytest

from luce.serve.chat.replay import ReplayCache
from luce.storage import read_checked, replacing, write_checked
from support.engine import SETTINGS, tiny_weights
from support.server import serving


@contextmanager
def file_size_limit(size):
    """Beyond the limit a write fails as it does on a full disk, with an error that names no file."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_failed_write_names_its_file_and_keeps_the_old_one(tmp_path):
    (path := tmp_path / "profile.yaml").write_text("old")
    with pytest.raises(OSError, match=r"profile\.yaml") as raised, file_size_limit(10), replacing(path) as temporary:
        temporary.write_text("new" * 10)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(path))
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_failed_read_keeps_its_own_name(tmp_path):
    with pytest.raises(FileNotFoundError, match="source"), replacing(tmp_path / "target") as temporary:
        shutil.copyfile(tmp_path / "source", temporary)


@pytest.mark.parametrize("data", [b"", b"some data"])
def test_a_checked_file_that_is_cut_or_zeroed_reads_as_missing(tmp_path, data):
    write_checked(path := tmp_path / "entry", data)
    assert read_checked(path) == data
    stored = path.read_bytes()
    for damaged in (*(stored[:length] for length in range(len(stored))), bytes(len(stored))):
        path.write_bytes(damaged)
        assert read_checked(path) is None


def test_saved_replies_with_any_flipped_bit_are_ignored(tmp_path):
    saved, loaded = ReplayCache(2**20), ReplayCache(2**20)
    saved.put(b"digest", [1, 2, 3], frozenset([4]))
    saved.save(path := tmp_path / "replays.npz")
    stored = path.read_bytes()
    for index, byte in enumerate(stored):
        path.write_bytes(stored[:index] + bytes([byte ^ 1 << index % 8]) + stored[index + 1 :])
        loaded.load(path)
    assert loaded.size == 0


@pytest.mark.slow
def test_a_built_model_serves_from_a_home_that_takes_no_write(tmp_path, tmp_path_factory, luce_home):
    # Permissions do not bind root, so each path that the server writes is blocked by an entry of the wrong kind.
    for folder in ("prefixes", "servers"):
        (luce_home / folder).touch()
    (luce_home / "last_model.json").mkdir()
    with serving(tmp_path, f"model={tiny_weights(tmp_path_factory.getbasetemp()).path}", *SETTINGS) as server:
        reply = server.http.post(
            "/v1/chat/completions", json={"messages": [{"role": "user", "content": "a " * 50}], "max_tokens": 2}
        )
        assert reply.status_code == 200
        server.process.terminate()
        assert server.process.wait(30) == 0
    log = server.log.read_text()
    assert "Traceback" not in log and str(luce_home / "prefixes") in log
