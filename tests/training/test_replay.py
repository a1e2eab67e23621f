"""A resumed run gets the batches that an unbroken one would, or says that it cannot."""

import numpy as np
import optax
import pytest

from safetrain import CheckpointError
from tests.probes import assert_same
from tests.training.common import Crash, X, Y, assert_identical, batches, failing_at, plain


class Shuffled:
    """Each pass has another order, as in a seeded PyTorch loader. It has five batches."""

    def __init__(self, seed=0):
        self.rng, self.read = np.random.default_rng(seed), 0

    def __iter__(self):
        for rows in self.rng.permutation(20).reshape(5, 4):
            self.read += 1
            yield X[rows], Y[rows]


class Seekable:
    """Like `Shuffled`, but it knows its position, and rewinds as it ends a pass."""

    def __init__(self):
        self.epoch = self.index = self.read = 0

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(20).reshape(5, 4)
        for rows in order[self.index :]:
            self.index, self.read = self.index + 1, self.read + 1
            yield X[rows], Y[rows]
        self.epoch, self.index = self.epoch + 1, 0

    def get_state(self):
        return self.epoch, self.index

    def set_state(self, state):
        self.epoch, self.index = state


def sharing_a_generator():
    rng = np.random.default_rng(0)
    return {"data": Shuffled(rng), "validation_data": Shuffled(rng), "patience": 9}


def endless():
    loader = Shuffled()
    while True:
        yield from loader


CALLS = {
    "list": lambda: {"data": batches(4)[:5]},
    "shuffled": lambda: {"data": Shuffled()},
    "seekable": lambda: {"data": Seekable(), "callback": lambda *_: None},
    "one generator for two loaders": sharing_a_generator,
    "by steps": lambda: {**sharing_a_generator(), "steps": 9, "eval_every": 2, "callback": print},
    "stream": lambda: {"data": endless(), "steps": 9},
}


def run(directory, epochs=3, **options):
    saving = {"checkpoint_every": 1} if directory else {}
    return plain(directory, epochs, tx=optax.adam(0.1), accumulate=2, **saving, **options)


@pytest.mark.parametrize("name", CALLS)
def test_a_run_that_is_broken_again_and_again_ends_as_an_unbroken_one(name, tmp_path):
    """A pass has three steps, of which the last is short."""
    for step in (4, 6, 7):
        with pytest.raises(Crash):
            run(tmp_path, **CALLS[name](), on_step=failing_at(step))
    assert_identical(run(tmp_path, **CALLS[name]()), run(None, **CALLS[name]()))


@pytest.mark.parametrize(("kind", "read"), [(Shuffled, 15), (Seekable, 1 + 5)])
def test_earlier_passes_are_read_again_only_if_there_is_no_other_way(kind, read, tmp_path):
    run(tmp_path, 2, data=kind())
    assert_identical(run(tmp_path, data=(loader := kind())), run(None, data=kind()))
    assert loader.read == read


def test_the_same_loader_goes_on_between_passes_and_is_refused_within_one(tmp_path):
    loader = Shuffled()
    run(tmp_path, 1, data=loader)
    assert_identical(run(tmp_path, 2, data=loader), run(None, 2, data=Shuffled()))
    with pytest.raises(Crash):
        run(tmp_path, data=loader, on_step=failing_at(8))
    with pytest.raises(CheckpointError, match=r"unbroken.*Build the loader anew"):
        run(tmp_path, data=loader)
    assert_identical(run(tmp_path, data=Shuffled()), run(None, data=Shuffled()))


def test_a_loader_whose_later_passes_do_not_come_again_is_refused(tmp_path):
    class Drifting(Shuffled):
        def __init__(self, later):
            super().__init__()
            self.later = np.random.default_rng(later)

        def __iter__(self):
            yield from super().__iter__()
            self.rng = self.later

    run(tmp_path, 2, data=Drifting(1))
    with pytest.raises(CheckpointError, match="later batches do not come again"):
        run(tmp_path, data=Drifting(2))


def test_other_data_goes_on_with_a_notice(tmp_path, caplog):
    run(tmp_path, 1, data=Shuffled())
    assert run(tmp_path, 2, data=Shuffled(1)).steps == 6
    assert "Changed since then: the data" in caplog.text


def test_a_stream_that_another_fit_has_read_from_is_replayed_too(tmp_path):
    def script(directory, **options):
        stream = endless()
        warm = run(None, data=stream, steps=1)
        return run(directory, data=stream, steps=6, params=warm.params, **options)

    with pytest.raises(Crash):
        script(tmp_path, on_step=failing_at(4))
    assert_identical(script(tmp_path), script(None))


@pytest.mark.parametrize(("kind", "length"), [(endless, "steps"), (Shuffled, "epochs")])
def test_a_loader_that_lost_a_batch_to_a_refused_call_is_not_read_on(kind, length, tmp_path):
    loader = kind()
    for count in (1, 2):
        result = run(tmp_path, data=loader, **{length: count})
    assert_same(result.params, run(None, data=kind(), **{length: 2}).params, rtol=0, atol=0)
    for count, message in [(2, "finished run"), (3, "has moved on")]:
        with pytest.raises(CheckpointError, match=message):
            run(tmp_path, data=loader, **{length: count})


@pytest.mark.parametrize("eval_every", [None, 2])
def test_a_run_whose_stream_ended_is_not_returned_for_another_fold(eval_every, tmp_path):
    def fold(left_out, steps):
        stream = (batch for i, batch in enumerate(batches(4)[:5]) if i != left_out)
        return plain(tmp_path, data=stream, steps=steps, eval_every=eval_every)

    with pytest.warns(UserWarning, match="data ended after 4"):
        fold(1, 100)
    for left_out, steps, message in [
        (0, 100, "finished"),
        (2, 100, "finished"),
        (2, 200, "no batch"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            fold(left_out, steps)
    with pytest.warns(UserWarning, match="data ended after 5"):
        fold(None, 200)


@pytest.mark.parametrize("step", [4, 7])
def test_a_loader_that_the_callback_changes_is_refused(step, tmp_path):
    def script(**options):
        loader = Shuffled()
        set_epoch = lambda epoch, *_: vars(loader).update(rng=np.random.default_rng(epoch + 1))
        return run(tmp_path, data=loader, callback=set_epoch, **options)

    with pytest.raises(Crash):
        script(on_step=failing_at(step))
    with pytest.raises(CheckpointError, match="as a callback may, give it get_state"):
        script()
