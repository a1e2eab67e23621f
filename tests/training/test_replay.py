"""A resumed run gets the batches that an unbroken one would, or says that it cannot."""

import itertools

import numpy as np
import optax
import pytest

from safetrain import CheckpointError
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
    return itertools.chain.from_iterable(itertools.repeat(Shuffled()))


CALLS = {
    "list": lambda: {"data": batches(4)[:5]},
    "shuffled": lambda: {"data": Shuffled()},
    "seekable": lambda: {"data": Seekable()},
    "one generator for two loaders": sharing_a_generator,
    "by steps": lambda: {**sharing_a_generator(), "steps": 9, "eval_every": 2},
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
