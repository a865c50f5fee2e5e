import numpy as np
import pytest

import jaxflow as jf

pad, windows = jf.preprocessing.pad_sequences, jf.preprocessing.timeseries_dataset_from_array
ROWS = [[1, 2, 3], [4], [], [1.9]]
SERIES = np.arange(10)


def listed(dataset):
    return [(x.tolist(), y.tolist()) for x, y in dataset.as_numpy_iterator()]


def test_padding_from_every_source():
    ragged = jf.Ragged.from_list(ROWS)
    for rows in (ROWS, ragged, jf.Dataset.from_tensor_slices(ragged)):
        assert pad(rows, maxlen=2).tolist() == [[2, 3], [0, 4], [0, 0], [0, 1]]
    assert pad([["a"], ["bc", "d"]], dtype=str, value="", padding="post").tolist() == [["a", ""], ["bc", "d"]]


@pytest.mark.parametrize("mapped", [False, True])
def test_windows_and_their_targets(tmp_path, mapped):
    np.save(tmp_path / "series.npy", SERIES)
    series = np.load(tmp_path / "series.npy", mmap_mode="r" if mapped else None)
    found = windows(series, 10 * SERIES, 3, sequence_stride=2, sampling_rate=2, batch_size=2)
    assert listed(found) == [([[0, 2, 4], [2, 4, 6]], [0, 20]), ([[4, 6, 8]], [40])]
    shuffled = listed(windows(series, SERIES[2:], 2, shuffle=True, batch_size=None, start_index=1))
    assert shuffled != sorted(shuffled) == [([i, i + 1], i + 2) for i in range(1, 8)]
    assert len(windows(series, None, 11)) == 0


def test_windows_are_not_copied():
    # As copies these would take 800 GB.
    dataset = windows({"x": np.arange(1_000_000, dtype="f4")}, None, 300_000, batch_size=None)
    assert dataset[len(dataset) - 1]["x"][-1] == 999_999


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: pad([1, 2]), "item 0"),
        (lambda: pad([[1], [2**40]]), "item 1 holds 1099511627776"),
        (lambda: pad([[np.nan]]), "holds nan"),
        (lambda: pad([["a"]]), "dtype=object"),
        (lambda: pad(ROWS, padding="left"), '"pre" or "post"'),
        (lambda: pad(jf.Dataset.range(2).enumerate()), "lambda x, y: x"),
        (lambda: windows(SERIES, None, 2, end_index=11), "within the 10 rows"),
        (lambda: windows((SERIES, SERIES[1:]), None, 2), "one row for each"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(jf.Error, match=message):
        misuse()
