"""A field that nothing uses is not decoded. The files here are broken, so decoding one raises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Dataset

Image = pytest.importorskip("PIL.Image")
LABELS = [0] * 4 + [1] * 4 + [2] * 4


def write(folder, broken=()):
    for number, label in enumerate(LABELS):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        path = folder / str(label) / f"{number:02}.png"
        path.write_bytes(b"broken") if number in broken else Image.new("L", (5, 4), number).save(path)
    return folder


def listed(dataset):
    return jax.tree.map(np.ndarray.tolist, [jax.tree.map(np.asarray, x) for x in dataset.as_numpy_iterator()])


def label(image, label):
    return label


def shade(image, label):
    return image[0, 0, 0]


def scaled(image, label):
    return image / 255, label


@pytest.mark.parametrize(
    "build",
    [
        lambda data: data.map(label),
        lambda data: data.shuffle().repeat(2).skip(1).take(15).map(label),
        lambda data: data.batch(5).map(label),
        lambda data: data.map(scaled).map(label),
        lambda data: data.random_map(lambda key, x, y: (jf.image.random_flip(key, x), 2 * y)).map(label),
        lambda data: data.map(lambda x, y: {"x": x / 255, "y": jax.nn.one_hot(y, 3)}).map(
            lambda row: row["y"]
        ),
        lambda data: data.filter(lambda x, y: y != 1).map(label),
        lambda data: data.enumerate().map(lambda number, pair: number + pair[1]),
        lambda data: Dataset.zip(data, data[::-1]).map(lambda a, b: a[1] - b[1]),
        lambda data: data.concatenate(data).map(label),
        lambda data: data.split([0.5, 0.5], stratify=label)[0].map(label),
        lambda data: data.folds(2, stratify=label)[0][1].map(label),
        lambda data: data.split([0.5, 0.5], groups=label)[0].map(label),
        lambda data: data.sample(lambda image, label: 1.0 + label, 5).map(label),
        lambda data: data.map(scaled).split([0.5, 0.5], stratify=label)[1].map(label),
    ],
)
def test_labels_are_read_without_their_images(tmp_path, build):
    data = jf.io.read_image_folder(write(tmp_path, broken=range(12)), image_size=4)
    in_memory = Dataset.from_tensor_slices((np.zeros((12, 4, 4, 3), np.uint8), np.int32(LABELS)))
    assert listed(build(data)) == listed(build(in_memory))


def test_every_reader_of_labelled_files_skips_them(tmp_path):
    write(tmp_path, broken=range(12))
    (tmp_path / "map.tsv").write_text("absent.png\t3\nabsent.png\t4\n")
    assert listed(jf.io.read_image_map(tmp_path / "map.tsv").map(label)) == [3, 4]
    datasets = [jf.io.read_image_folder(tmp_path, decode=decode) for decode in (True, False)]
    for path in list(tmp_path.glob("*/*.png")):
        path.rename(path.with_suffix(".txt")).write_bytes(b"\xff is not UTF-8")
    for data in [*datasets, jf.io.read_text_folder(tmp_path)]:
        assert listed(data.map(label)) == LABELS
        with pytest.raises(jf.RecordError):
            listed(data)


def test_a_filter_decodes_only_what_it_keeps(tmp_path):
    data = jf.io.read_image_folder(write(tmp_path, broken=range(4, 8)), image_size=4)
    kept, shades = data.filter(lambda image, label: label != 1), [0, 1, 2, 3, 8, 9, 10, 11]
    assert listed(kept.map(shade)) == shades
    assert len(kept) == 8
    assert sorted(listed(kept.shuffle().map(shade))) == shades
    assert listed(data.take_while(lambda image, label: label < 1).map(shade)) == shades[:4]
    rows = data.shuffle().filter(lambda image, label: label != 1).shuffle(3)
    next(first := rows.as_numpy_iterator())
    (second := rows.as_numpy_iterator()).set_state(first.get_state())
    np.testing.assert_equal(list(second), list(rows.as_numpy_iterator(epoch=0))[1:])


def test_what_depends_on_the_image_still_sees_it(tmp_path):
    data, printed = jf.io.read_image_folder(write(tmp_path), image_size=4), []

    def watched(image, label):
        jax.debug.callback(lambda value: printed.append(int(value)), image[0, 0, 0])
        return image / 2, label

    assert listed(data.map(lambda x, y: (x, y + x.max())).map(label)) == list(np.arange(12) + LABELS)
    assert listed(data.filter(lambda x, y: x.max() > 6).map(label)) == LABELS[7:]
    assert listed(data.host_filter(lambda x, y: x.max() > 6).map(label)) == LABELS[7:]
    assert listed(data.map(watched).map(label)) == LABELS
    jax.effects_barrier()
    assert set(printed) == set(range(12))


def test_an_eager_function_sees_real_images(tmp_path):
    seen = []

    def looking(image, label):
        seen.append(image)
        return label

    labels = jf.io.read_image_folder(write(tmp_path), image_size=4).map(looking)
    seen.clear()
    assert listed(labels.with_options(jf.Options(eager=True))) == LABELS
    assert {int(jnp.max(image)) for image in seen} == set(range(12))


def test_ignore_errors_skips_a_broken_image_even_if_it_is_unused(tmp_path):
    data = jf.io.read_image_folder(write(tmp_path, broken=[0, 9]), image_size=4)
    assert listed(data.map(scaled).map(label).ignore_errors()) == [0] * 3 + [1] * 4 + [2] * 3
    kept = data.shuffle().filter(lambda image, label: label != 1)
    assert len(kept) == 8
    assert sorted(listed(kept.map(label).ignore_errors())) == [0] * 3 + [2] * 3
    assert sorted(listed(kept[:7].concatenate(kept[7:]).ignore_errors().map(label))) == [0] * 3 + [2] * 3
