import os
import stat

import pytest

from longshard.storage import durable


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_text_replaces_nothing_but_a_regular_file(tmp_path, make):
    make(path := tmp_path / "result")
    before = path.stat()
    with pytest.raises(OSError, match="not a regular file"):
        durable.write_text(path, "new")
    assert (path.stat(), list(tmp_path.iterdir())) == (before, [path])


def test_a_private_file_stays_private(tmp_path):
    (path := tmp_path / "result").touch(mode=0o600)
    durable.write_text(path, "new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)


def test_discarding_a_link_leaves_what_it_points_to(tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "weights").touch()
    (tmp_path / "link").symlink_to(theirs)
    durable.discard(tmp_path / "link")
    assert set(tmp_path.rglob("*")) == {theirs, theirs / "weights"}


def test_a_folder_with_files_is_replaced_only_on_request(tmp_path):
    staged, path = tmp_path / "staged", tmp_path / "result"
    for folder in (staged, path):
        folder.mkdir()
        (folder / f"of {folder.name}").touch()
    with pytest.raises(OSError, match="not empty"):
        durable.publish(staged, path)
    assert set(tmp_path.glob("*/*")) == {staged / "of staged", path / "of result"}
    durable.publish(staged, path, replace_folder=True)
    assert set(tmp_path.rglob("*")) == {path, path / "of staged"}
