import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import safetrain
from safetrain import pad_to_bucket
from tests.probes import compiles, no_compiles


@given(st.lists(st.lists(st.integers(-9, 9), max_size=40), min_size=1, max_size=5))
def test_the_mask_gives_back_each_row(rows):
    padded, mask = pad_to_bucket(rows, value=-100)
    assert [row[keep].tolist() for row, keep in zip(padded, mask, strict=True)] == rows
    assert (padded[~mask] == -100).all()
    assert padded.shape[1] == min(n for n in (8, 16, 32, 64) if n >= max(map(len, rows)))


ROWS = [[1, 2, 3], [4]]
FORMS = {
    "tuples": [(1, 2, 3), (4,)],
    "arrays": [np.array(row) for row in ROWS],
    "device arrays": [jnp.array(row) for row in ROWS],
    "mixed": [np.array(ROWS[0]), ROWS[1]],
    "object array": np.array(ROWS, dtype=object),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("axis", [1, -1])
def test_rows_in_any_ordinary_form(form, axis):
    with no_compiles():
        padded, mask = pad_to_bucket(FORMS[form], axis, buckets=[16, 4])
    assert (type(padded), padded.dtype.kind, mask.dtype) == (np.ndarray, "i", bool)
    assert (padded.tolist(), mask.sum(1).tolist()) == ([[1, 2, 3, 0], [4, 0, 0, 0]], [3, 1])


@pytest.mark.parametrize(
    "batch",
    [
        {"tokens": ROWS, "label": [7, 8]},
        {"tokens": ROWS, "label": np.array([7, 8])},
        collections.UserDict(tokens=ROWS, label=[7, 8]),
        [{"tokens": ROWS[0], "label": 7}, {"tokens": ROWS[1], "label": 8}],
    ],
)
def test_labels_are_stacked_and_not_padded(batch):
    padded, mask = pad_to_bucket(batch, buckets=(4,))
    expected = {"tokens": [[1, 2, 3, 0], [4, 0, 0, 0]], "label": [7, 8]}
    assert (jax.tree.map(np.ndarray.tolist, padded), mask.shape) == (expected, (2, 4))


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.uint8, bool])
def test_an_array_along_any_axis(axis, dtype):
    x = np.ones((3, 9, 16), dtype)
    padded, mask = pad_to_bucket(x, axis)
    widths = np.zeros((3, 2), int)
    widths[axis, 1] = (5, 7, 0)[axis]
    assert padded.dtype == dtype
    np.testing.assert_array_equal(padded, np.pad(x, widths))
    np.testing.assert_array_equal(mask, padded[(..., *[0] * (2 - axis % 3))].astype(bool))
    assert not np.shares_memory(padded, x)


@pytest.mark.parametrize("sequence", [range(3), [0, 1, 2], np.arange(3)])
def test_one_sequence(sequence):
    padded, mask = pad_to_bucket(sequence, axis=0, value=9)
    assert (padded.tolist(), mask.sum()) == ([0, 1, 2, 9, 9, 9, 9, 9], 3)


def test_rows_with_features_and_an_empty_one():
    padded, mask = pad_to_bucket([np.ones((2, 3), "f"), [], np.ones((9, 3), "f")], value=-np.inf)
    assert (padded.shape, padded.dtype, mask.sum(1).tolist()) == ((3, 16, 3), "f", [2, 0, 9])
    assert np.isfinite(padded).sum() == 33


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        (ROWS, {"buckets": (1, 2)}, "length 3.*Add a longer bucket"),
        (ROWS, {"buckets": 8}, "buckets must be lengths"),
        (ROWS, {"buckets": (0, 8)}, "Each of buckets"),
        (ROWS, {"value": 0.5}, "value=0.5 is no int"),
        (np.ones((1, 2), np.uint8), {"value": -1}, "value=-1 is no uint8"),
        (ROWS, {"axis": 1.0}, "axis must be an integer"),
        ([1, 2, 3], {}, "pass axis=0"),
        (tuple(ROWS), {}, "pass a list of them"),
        ([], {}, "without rows"),
        ({"a": ROWS, "b": ROWS[::-1]}, {}, r"batch\['a'\].*batch\['b'\].*one mask"),
        ([np.ones((2, 3)), np.ones((2, 4))], {}, "differ in more than axis 1"),
        ([{"a": [1]}, {"b": [1]}], {}, "differ in their structure"),
        ((np.ones((2, 3)), np.ones((2, 3, 4))), {"axis": -1}, "Count it from the front"),
    ],
)
def test_bad_input_is_explained(batch, options, message):
    with pytest.raises(safetrain.InvalidArgumentError, match=message):
        pad_to_bucket(batch, **options)


def test_it_is_refused_inside_a_trace():
    with pytest.raises(safetrain.InvalidArgumentError, match="before the jitted function"):
        jax.jit(pad_to_bucket)(np.ones((2, 3)))


def test_serving_every_length_up_to_512_compiles_seven_programs():
    safetrain.clear_cache()
    mean = safetrain.jit(lambda x, mask: x.mean(1, where=mask))
    with compiles() as names:
        means = [float(mean(*pad_to_bucket([range(n)])).item()) for n in range(1, 513)]
    assert len(names) == 7
    assert means == pytest.approx([n / 2 for n in range(512)])
