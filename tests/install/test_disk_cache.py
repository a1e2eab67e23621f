"""`--cache`. Most tests stand for a new process by dropping what this one has compiled."""

import contextlib
import errno
import os
import shutil
import stat
import warnings
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.compilation_cache import compilation_cache

import safetrain
from safetrain._install import cache_folder, state
from safetrain._jax import disk, originals
from tests.optional_nnx import needs_nnx, nnx, our_nnx
from tests.probes import assert_same, installed, python

X = np.arange(4, dtype="f")


@pytest.fixture(autouse=True)
def _own_cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


@pytest.fixture
def directory(tmp_path):
    with installed(cache=tmp_path / "cache"):
        yield tmp_path / "cache"


@contextlib.contextmanager
def setting(name, value):
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)
        compilation_cache.reset_cache()


def compiles_of(call):
    """How many programs XLA compiles for `call`, when safetrain has none in memory."""
    safetrain.clear_cache()
    before = state.compiles - state.read_from_disk
    call()
    return state.compiles - state.read_from_disk - before


def trial(rate, x=X):
    def run():
        np.testing.assert_allclose(jax.jit(lambda w: w - rate * w * w)(x), x - rate * x * x, 1e-5)

    return compiles_of(run)


def entries(directory):
    return sorted(Path(directory).glob("safetrain-*/*-cache"))


def test_only_the_first_trial_compiles(directory):
    assert [trial(rate) for rate in (0.1, 0.2, 0.3)] == [1, 0, 0]
    assert "saved in programs read from disk" in safetrain.report()
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (directory, *directory.iterdir())}
    assert modes == {0o700}


def by_fit(rate):
    loss = lambda w, batch: jnp.mean((batch @ w - 2) ** 2)
    tx, data = optax.adamw(rate, weight_decay=rate / 3), np.ones((16, 4), "f")
    return safetrain.fit(loss, X, tx, data, epochs=2, batch_size=4).params


def by_nnx(rate):
    model = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(rate), wrt=nnx.Param)
    step = lambda model, optimizer: optimizer.update(model, nnx.grad(lambda m: m(X).sum())(model))
    our_nnx.jit(step)(model, optimizer)
    return model.kernel[...]


def by_jit(rate):
    return safetrain.jit(lambda x: x * rate)(X)


@pytest.mark.parametrize("train", [by_jit, by_fit, pytest.param(by_nnx, marks=needs_nnx)])
def test_our_own_functions_gain_too(train, tmp_path):
    expected, found = train(0.03), []
    with installed(cache=tmp_path):
        assert compiles_of(lambda: train(0.01)) > 0
        assert compiles_of(lambda: found.append(train(0.03))) == 0
    assert_same(found[0], expected)


def test_nothing_is_written_unless_asked_for_and_uninstall_puts_everything_back(tmp_path):
    def everything():
        return *map(dict, (jax.config.values, os.environ, safetrain.configure_cache())), [
            *warnings.filters
        ]

    before = everything()
    with installed():
        trial(0.1)
        assert not list(tmp_path.iterdir())
        safetrain.install(cache=True)
        safetrain.install(strict=True)  # An option that is not given stays.
        assert [trial(0.1), trial(0.2)] == [1, 0]
    assert before == everything()
    with installed():
        assert trial(0.3, X[:3]) == 1
    assert len(entries(tmp_path / "home" / "safetrain")) == 1


@pytest.mark.parametrize("is_set_first", [True, False])
def test_jaxs_own_directory_is_used_and_its_other_files_are_left_alone(tmp_path, is_set_first):
    (own := tmp_path / "own").mkdir(0o755)
    (own / "jit_f-0-cache").write_bytes(b"written by plain JAX")
    contexts = [setting("jax_compilation_cache_dir", str(own)), installed(cache=True)]
    with contexts[not is_set_first], contexts[is_set_first]:
        counts = [trial(rate) for rate in (0.1, 0.2, 0.3)]
    assert (counts[0], counts[2]) == (1, 0) and entries(own)
    assert (own / "jit_f-0-cache").exists() and not (tmp_path / "home").exists()


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_directory_that_others_can_write_to_is_refused(tmp_path, mode):
    tmp_path.chmod(mode)
    with pytest.raises(safetrain.InvalidArgumentError, match="chmod go-w"):
        safetrain.install(cache=tmp_path)
    assert not state.is_installed
    with installed(cache=True), setting("jax_compilation_cache_dir", str(tmp_path)):  # noqa: SIM117
        with pytest.raises(safetrain.InvalidArgumentError, match="written to by others"):
            trial(0.1)
    assert not list(tmp_path.iterdir())


def test_another_users_directory_is_refused(tmp_path, monkeypatch):
    if os.geteuid() == 0:
        os.chown(tmp_path, 1234, -1)
    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    with pytest.raises(safetrain.InvalidArgumentError, match="another user"):
        safetrain.install(cache=tmp_path)


@pytest.mark.parametrize("cache", ["", 1, "gs://bucket", __file__, f"{__file__}/below"])
def test_a_bad_place_is_refused(cache):
    with pytest.raises(safetrain.InvalidArgumentError, match="cache must be"):
        safetrain.install(cache=cache)
    assert not state.is_installed


def test_the_launcher_refuses_before_the_program_runs(tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o777)
    for words, reason in ("--cache=shared", "chmod"), ("--cache shared", "write --cache=shared"):
        done = python(
            "-m", "safetrain", *words.split(), "-c", "print(1)", cwd=tmp_path, check=False
        )
        assert (done.returncode, done.stdout) == (2, "") and reason in done.stderr


def flip_a_bit(entry):
    contents = bytearray(entry.read_bytes())
    contents[len(contents) // 2] ^= 1
    entry.write_bytes(contents)


def put_another_program(entry):
    """As damage is under Zstandard, which has no checksum: JAX loads the entry without an error."""
    safetrain.jit(lambda w: w + 0.7 * w * w)(X)
    (other,) = set(entries(entry.parent.parent)) - {entry}
    other.replace(entry)


DAMAGE = {
    "killed in the write": lambda entry: os.truncate(entry, entry.stat().st_size // 2),
    "killed before the write": Path.unlink,
    "empty": lambda entry: os.truncate(entry, 0),
    "a flipped bit": flip_a_bit,
    "loads, but is wrong": put_another_program,
    "a cut digest": lambda entry: os.truncate(next(entry.parent.glob("*-digests")), 5),
    "all deleted": lambda entry: shutil.rmtree(entry.parent.parent),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", DAMAGE)
def test_damage_costs_one_compile(directory, name, recwarn):
    trial(0.1)
    DAMAGE[name](*entries(directory))
    assert [trial(0.2), trial(0.3)] == [1, 0]
    assert not recwarn


def test_a_full_disk_costs_compiles_and_what_is_stored_still_serves(directory, monkeypatch, caplog):
    def fail(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    trial(0.1)
    monkeypatch.setattr(cache_folder.CacheFolder, "expect", fail)
    assert [trial(0.1, X[:2]), trial(0.1, X[:3]), trial(0.2, X[:3]), trial(0.2)] == [1, 1, 1, 0]
    assert caplog.text.count("No space left") == 1
    caplog.clear()


def test_deleting_the_folder_during_a_write_does_not_stop_later_ones(directory, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="Error writing"):
        patch.setattr(cache_folder.CacheFolder, "_trim", lambda *_: shutil.rmtree(directory))
        trial(0.1)
    assert [trial(0.2), trial(0.3)] == [1, 0]


def test_a_jax_whose_reads_cannot_be_checked_runs_without_the_disk(directory, monkeypatch, caplog):
    trial(0.1)
    monkeypatch.setattr(disk, "key_being_read", lambda: disk._local("renamed", "key"))
    assert [trial(0.2), trial(0.3)] == [1, 1]
    assert caplog.text.count("stores no more programs") == 1
    caplog.clear()


def test_each_processor_has_its_own_programs(tmp_path, monkeypatch):
    ours, counts = cache_folder._processor(), []
    text = Path.read_text
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_text", lambda path: text(path).replace("flags", "flags: other"))
        patch.setattr(cache_folder.platform, "machine", lambda: "other")
        other = cache_folder._processor.__wrapped__()
    for processor in (ours, other, ours, other):
        monkeypatch.setattr(cache_folder, "_processor", lambda: processor)
        with installed(cache=tmp_path):
            counts.append(trial(0.1))
    assert counts == [1, 1, 0, 0]


@pytest.mark.parametrize("bound", ["bytes", "files"])
def test_it_is_bounded_and_keeps_what_is_in_use(tmp_path, monkeypatch, bound):
    with installed(cache=tmp_path):
        trial(0.1)
    limit = 5 * entries(tmp_path)[0].stat().st_size
    (tmp_path / "notes-cache").write_text("the user's")
    if bound == "files":
        monkeypatch.setattr(cache_folder, "_MAX_FILES", 8)
    else:
        monkeypatch.setattr("safetrain._install.disk_cache.MAX_BYTES", limit)
    with installed(cache=tmp_path):
        for length in range(5, 15):
            assert [trial(0.1, np.ones(length, "f")), trial(0.2)] == [1, 0]
    assert 2 <= len(entries(tmp_path)) <= 5 and (tmp_path / "notes-cache").exists()
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= limit * 1.5


def in_scan(f):
    return lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=2)[0]


# For each way to capture `data`: how `f = lambda x: x * data` is run, and whether it is stored.
CAPTURES = {
    "jit": (lambda f, x: jax.jit(f)(x), True),
    "inner jit": (lambda f, x: jax.jit(lambda x: jax.jit(f)(x) + x)(x), True),
    "inner jit in a scan": (lambda f, x: safetrain.jit(in_scan(jax.jit(f)))(x), True),
    "un-jitted scan": (lambda f, x: in_scan(jax.jit(f))(x), True),
    "an older jit in a scan": (lambda f, x: jax.jit(in_scan(originals.jit(f)))(x), False),
    "ahead of time": (lambda f, x: jax.jit(f).lower(x).compile()(x), False),
}


def is_on_disk(data, directory):
    stored = [zlib.decompress(path.read_bytes()) for path in directory.rglob("*-cache")]
    return any(data[:8].tobytes() in contents for contents in stored)


@pytest.mark.parametrize(("length", "convert"), [(8, np.asarray), (4096, jax.device_put)])
@pytest.mark.parametrize("name", CAPTURES)
def test_captured_arrays_stay_off_the_disk(directory, name, length, convert):
    (run, is_stored), rng = CAPTURES[name], np.random.default_rng(0)
    for is_second in (False, True):
        data, x = rng.normal(size=(2, length)).astype("f")
        captured = convert(data)
        count = compiles_of(lambda: run(lambda x: x * captured, x))
        assert not (is_stored and is_second and count) and not is_on_disk(data, directory)


def test_the_probe_finds_what_plain_jax_stores(tmp_path):
    data = np.random.default_rng(0).normal(size=64).astype("f")
    with (
        setting("jax_compilation_cache_dir", str(tmp_path)),
        setting("jax_persistent_cache_min_compile_time_secs", 0),
    ):
        compilation_cache.reset_cache()
        jax.jit(lambda x: x * data)(data)
    assert is_on_disk(data, tmp_path)


SERIALIZE = """
import jax, jax.numpy as jnp, numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
x = np.arange(8, dtype="f")
forms = [lambda x: jnp.tanh(x) * 0.3, lambda x: jnp.tanh(x) * x]
for is_called_first in (False, True):
    for form in forms:
        f = jax.jit(lambda x: form(x[::-1]) if is_called_first else form(x))
        if is_called_first:
            f(x)
        print(np.asarray(deserialize_and_load(*serialize(f.lower(x).compile()))(x)).round(4))
"""


@pytest.mark.full
def test_an_executable_serializes_whole_when_the_cache_is_warm(tmp_path):
    expected = python("-c", SERIALIZE).stdout
    for _ in range(2):
        assert python("-m", "safetrain", f"--cache={tmp_path}", "-c", SERIALIZE).stdout == expected
    assert expected.count("[") == 4 and entries(tmp_path)


TRIAL = """
import resource, sys, jax, jaxlib.version, numpy as np
from safetrain._install import state
rate, fault = float(sys.argv[1]), sys.argv[2:]
if fault == ["full"]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
if fault == ["upgraded"]:
    sys.modules["jax._src.cache_key"].jaxlib_version_str += ".1"
for length in range(2, 8):
    w = jax.jit(lambda w: w - rate * jax.grad(lambda w: (w**2).sum())(w))(np.ones(length, "f"))
    assert np.allclose(w, 1 - 2 * rate)
print("compiled", state.compiles - state.read_from_disk, np.asarray(w).tobytes().hex())
"""


@pytest.mark.full
def test_real_processes_on_a_full_disk_eight_at_once_and_after_an_upgrade(tmp_path):
    command = "-W", "error::UserWarning", "-m", "safetrain", f"--cache={tmp_path}", "-c", TRIAL
    cold = python(*command, 0.3, "full").stdout.split()
    assert cold[1] == "6" and entries(tmp_path)  # Each is cut short.
    for process in [python(*command, 0.11 + i / 100, start=True) for i in range(8)]:
        output = process.communicate(timeout=600)[0]
        assert process.returncode == 0, output
    assert python(*command, 0.3).stdout.split() == ["compiled", "0", cold[2]]
    assert python(*command, 0.3, "upgraded").stdout.split() == cold
