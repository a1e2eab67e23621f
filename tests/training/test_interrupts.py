"""Ctrl-C saves the last whole step, wherever it strikes."""

import signal

import pytest

from safetrain import load_checkpoint
from safetrain._training import engine
from tests.probes import assert_same
from tests.training.common import DATA, assert_identical, batches, failing_at, plain, start

BY_STEPS = {"steps": 2000, "batch_size": 11, "eval_every": 2000}


class Interrupting:
    """A loader that raises in place of that batch, counting from 1."""

    def __init__(self, at=None):
        self.at, self.read = at, 0

    def __iter__(self):
        for batch in batches(11):
            self.read += 1
            if self.read == self.at:
                raise KeyboardInterrupt
            yield batch


def interrupt_after_dispatch(monkeypatch, times):
    """While the results of a dispatch are being read, and its inputs are gone."""

    def fetch(*args, original=engine._fetch):
        monkeypatch.undo()
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)
        return original(*args)

    monkeypatch.setattr(engine, "_fetch", fetch)


def test_a_signal_saves_every_step_that_was_sent(tmp_path, monkeypatch):
    handler, logged = signal.getsignal(signal.SIGINT), []
    options = {**BY_STEPS, "on_step": lambda step, _: logged.append(step)}
    interrupt_after_dispatch(monkeypatch, times=1)
    with pytest.raises(KeyboardInterrupt):
        plain(tmp_path, **options)
    assert signal.getsignal(signal.SIGINT) is handler
    saved = load_checkpoint(tmp_path, start())
    assert 0 < saved.steps == logged[-1] < 2000
    assert_same(saved.params, plain(None, **BY_STEPS | {"steps": saved.steps}).params, atol=0)
    assert_identical(plain(tmp_path, **options), plain(None, **BY_STEPS))
    assert logged == list(range(1, 2001))


def test_a_second_signal_does_not_wait_for_a_save(tmp_path, monkeypatch):
    interrupt_after_dispatch(monkeypatch, times=2)
    with pytest.raises(KeyboardInterrupt):
        plain(tmp_path, **BY_STEPS)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "saved_steps"),
    [
        (lambda at: {"data": Interrupting(at and 4)}, 3),
        (lambda at: {"data": Interrupting(at and 4), "accumulate": 2}, 1),
        (lambda at: {"validation_data": Interrupting(at and 4), "patience": 3}, 2),
        (lambda at: {"batch_size": 11, "on_step": failing_at(at and 1, KeyboardInterrupt)}, 2),
        (lambda at: {"callback": lambda index, *_: failing_at(at, KeyboardInterrupt)(index, _)}, 2),
    ],
    ids=["loader", "inside a step", "last validation", "on_step", "callback"],
)
def test_an_interrupt_in_the_users_code_is_saved_and_resumed(options, saved_steps, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        plain(tmp_path, **options(1))
    assert load_checkpoint(tmp_path).steps == saved_steps
    assert_identical(plain(tmp_path, **options(None)), plain(None, **options(None)))


def test_a_handler_of_the_users_own_is_called_and_the_fit_goes_on(tmp_path, monkeypatch):
    calls = []
    previous = signal.signal(signal.SIGINT, lambda *_: calls.append("handled"))
    try:
        interrupt_after_dispatch(monkeypatch, times=1)
        assert plain(tmp_path, validation_data=DATA).steps == 2
    finally:
        signal.signal(signal.SIGINT, previous)
    assert calls == ["handled"]
