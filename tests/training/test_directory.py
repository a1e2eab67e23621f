"""The checkpoint directory: its name, its other files, and who else may use it."""

import errno
import fcntl
import os
import shutil
import signal

import pytest
from orbax.checkpoint._src.path import atomicity, atomicity_defaults

from safetrain import CheckpointError, load_checkpoint
from safetrain._training.checkpoints import folders
from tests.probes import python
from tests.training import script
from tests.training.common import assert_identical, contents, plain, start

ONLY_B = {"w": False, "b": True}


def test_the_users_files_in_numbered_folders_stay(tmp_path):
    (tmp_path / "2024" / "arrays").mkdir(parents=True)
    plain(tmp_path)
    (tmp_path / "2" / "notes.txt").write_text("good")
    assert plain(tmp_path, 5).steps == load_checkpoint(tmp_path).steps == 5
    assert sorted(x.name for x in tmp_path.iterdir()) == ["2", "2024", "4", "5"]
    assert [x.name for x in (tmp_path / "2").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("as_on_a_bucket", [False, True])
def test_only_our_own_folders_are_touched(as_on_a_bucket, tmp_path, monkeypatch):
    if as_on_a_bucket:
        rule = lambda *args, **kwargs: atomicity.CommitFileTemporaryPath
        monkeypatch.setattr(atomicity_defaults, "get_default_temporary_path_class", rule)
    for name in ("tensorboard", "2", "2024", "a.orbax-checkpoint-tmp"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "events").write_text(name)
    mine = contents(tmp_path)
    plain(tmp_path, 1)
    assert_identical(plain(tmp_path, 4), plain(None, 4))
    assert mine.items() <= contents(tmp_path).items()
    assert len(list(tmp_path.iterdir())) == 4 + 2


def test_an_unusable_directory_is_refused_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    steps = []
    with pytest.raises(CheckpointError, match="Cannot keep checkpoints in checkpoint_dir"):
        plain(tmp_path / "file" / "run", on_step=lambda *args: steps.append(args))
    assert not steps


@pytest.mark.parametrize(
    "name",
    [
        "layers=[64, 64]/*?{a}",
        "back\\slash %41#\n:é",
        os.fsdecode(b"\xff"),
        "a.__lock/b.orbax-checkpoint-tmp-1",
    ],
)
def test_any_name_can_be_read_and_resumed(name, tmp_path, caplog):
    caplog.set_level("ERROR", "safetrain.fit")  # xdist cannot pass on a notice that is not UTF-8.
    first = plain(tmp_path / name, 1, wrt=ONLY_B)
    assert_identical(load_checkpoint(tmp_path / name, start()), first)
    assert_identical(plain(tmp_path / name, 2, wrt=ONLY_B), plain(None, 2, wrt=ONLY_B))


def test_a_path_through_a_link_leads_where_the_system_says(tmp_path):
    (tmp_path / "far" / "away").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far" / "away")
    result = plain(tmp_path / "link" / ".." / "run", 1)
    assert_identical(load_checkpoint(tmp_path / "far" / "run", start()), result)


def test_a_path_too_long_for_the_files_in_it_is_refused_before_the_first_step(tmp_path):
    path, steps = tmp_path, []
    while len(str(path)) < os.pathconf(tmp_path, "PC_PATH_MAX") - 60:
        path /= "x" * 30
    with pytest.raises(CheckpointError, match="too long"):
        plain(path, on_step=lambda *args: steps.append(args))
    assert not steps


def test_a_save_that_cannot_be_read_is_an_error(tmp_path, monkeypatch):
    def losing_arrays(folder, *args, write=folders.write):
        write(folder, *args)
        (folder / "arrays" / "manifest.ocdbt").unlink()

    monkeypatch.setattr(folders, "write", losing_arrays)
    with pytest.raises(CheckpointError, match="Cannot keep checkpoints"):
        plain(tmp_path, 1)


def test_copies_links_and_files_inside_a_checkpoint_stay(tmp_path):
    run = tmp_path / "run"
    plain(run)
    shutil.copytree(run / "1", run / "0")
    shutil.move(run / "1", tmp_path / "kept")
    (run / "1").symlink_to(tmp_path / "kept")
    (run / "2" / "arrays" / "export.npz").write_text("mine")
    shutil.copytree(run / "0", run / "100")
    mine = contents(run / "0") | contents(run / "100") | contents(tmp_path / "kept")
    assert load_checkpoint(run).steps == 2
    plain(run, 5)
    assert mine.items() <= contents(tmp_path).items()
    assert (run / "1").is_symlink()
    assert contents(run / "2") == {run / "2" / "arrays" / "export.npz": b"mine"}


def test_frozen_weights_are_not_written_again_over_the_users_files(tmp_path):
    plain(tmp_path, 1, wrt=ONLY_B)
    (tmp_path / "frozen-weights" / "LICENSE").write_text("mine")
    for file in tmp_path.glob("frozen-weights/arrays/**/d/*"):
        file.write_bytes(b"cut")
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="Move that folder away"):
        plain(tmp_path, 2, wrt=ONLY_B)
    assert contents(tmp_path) == before


def test_a_second_live_run_is_refused_before_its_first_step(tmp_path):
    steps = []

    def start_another(*_):
        with pytest.raises(CheckpointError, match="another fit that is still running"):
            plain(tmp_path, on_step=lambda *args: steps.append(args))
        steps.append("refused")

    assert_identical(plain(tmp_path, callback=start_another), plain(None))
    assert steps == ["refused", "refused"]


def test_without_locks_a_second_run_is_found_at_the_next_save(tmp_path, monkeypatch):
    def unsupported(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    others = []
    with pytest.raises(CheckpointError, match="another fit that is still running"):
        plain(tmp_path, callback=lambda *_: others.append(plain(tmp_path, 1)))
    assert_identical(load_checkpoint(tmp_path, start()), others[0])


@pytest.mark.full
def test_a_worker_that_outlives_a_killed_run_does_not_block_its_restart(tmp_path):
    done = python(script.__file__, tmp_path, "orphan", check=False)
    assert done.returncode == -signal.SIGKILL, done.stderr
    worker = int(done.stdout)
    try:
        assert_identical(script.run(checkpoint_dir=tmp_path), script.run())
    finally:
        os.kill(worker, signal.SIGKILL)  # Raises unless it has lived until now.
