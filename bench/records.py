"""Small elements: a million scalars, and token sequences packed into rows."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bench.work import Bound, Contender, Pass, Work, faster

# tf.data and Grain take a minute or so for a million scalars, so they read a part.
SLOW_SHARE = 0.04
ROW, ROWS_PER_BATCH = 512, 16


def save_count(folder: Path, scale: float) -> None:
    np.save(folder / "count.npy", int(1_000_000 * scale))


def _added(numbers: Any) -> tuple[int, int]:
    count = total = 0
    for number in numbers:
        count, total = count + 1, total + int(number)
    return count, total


def jaxflow_scalars(count: int) -> Pass:
    import jaxflow as jf

    data = jf.Dataset.range(count).shuffle().map(lambda x: 2 * x + 1)
    return lambda epoch: _added(data.as_numpy_iterator(epoch=epoch))


def numpy_scalars(count: int) -> Pass:
    return lambda epoch: _added(2 * np.random.default_rng(epoch).permutation(count) + 1)


def tf_data_scalars(count: int) -> Pass:
    import tensorflow as tf

    count = int(count * SLOW_SHARE)
    data = tf.data.Dataset.range(count).shuffle(count).map(lambda x: 2 * x + 1)
    return lambda epoch: _added(data.as_numpy_iterator())


def grain_scalars(count: int) -> Pass:
    import grain

    data, options = grain.MapDataset.range(int(count * SLOW_SHARE)), grain.ReadOptions(0, 0)
    return lambda epoch: _added(data.shuffle(epoch).map(lambda x: 2 * x + 1).to_iter_dataset(options))


def check_scalars(count: int, results: list[Any]) -> None:
    for seen, total in results:
        assert seen in (count, int(count * SLOW_SHARE))
        assert total == seen**2  # the sum of the first odd numbers


class Corpus(NamedTuple):
    tokens: np.ndarray
    offsets: np.ndarray

    def sequences(self) -> list[np.ndarray]:
        return np.split(self.tokens, self.offsets[1:-1])


def save_corpus(folder: Path, scale: float) -> None:
    """Sequences of 20 to 400 tokens, cut to fill whole batches."""
    rng = np.random.default_rng(0)
    offsets = np.cumsum([0, *rng.integers(20, 400, int(20_000 * scale))])
    total = offsets[-1] - offsets[-1] % (ROW * ROWS_PER_BATCH)
    tokens = rng.integers(1, 50_000, total, np.int32)
    np.savez(folder / "corpus.npz", tokens=tokens, offsets=np.append(offsets[offsets < total], total))


def _add_packed(batches: Any) -> tuple[int, int, int]:
    """The sum of the tokens, the segments by their first positions, and the segments by their ids."""
    tokens = starts = segments = 0
    for batch, ids, positions in batches:
        tokens += int(batch.sum(dtype=np.int64))
        starts += positions.size - np.count_nonzero(positions)
        segments += int((ids[:, -1] - ids[:, 0] + 1).sum())
    return tokens, starts, segments


def jaxflow_packing(corpus: Corpus) -> Pass:
    import jaxflow as jf

    data = jf.Dataset.from_tensor_slices(jf.Ragged(*corpus)).shuffle().pack(ROW).batch(ROWS_PER_BATCH)
    return lambda epoch: _add_packed(
        (batch["tokens"], batch["segment_ids"], batch["positions"])
        for batch in data.as_numpy_iterator(epoch=epoch)
    )


def numpy_packing(corpus: Corpus) -> Pass:
    """Packs a whole epoch at once, which takes memory for several copies of it."""
    sequences = corpus.sequences()

    def run(epoch: int) -> Any:
        order = np.random.default_rng(epoch).permutation(len(sequences))
        tokens = np.concatenate([sequences[index] for index in order])
        starts = np.union1d(np.cumsum(np.diff(corpus.offsets)[order])[:-1], np.arange(0, len(tokens), ROW))
        lengths = np.diff(starts, append=len(tokens))
        ids = np.arange(len(starts), dtype=np.int32).repeat(lengths)
        positions = np.arange(len(tokens), dtype=np.int32) - starts.astype(np.int32).repeat(lengths)
        columns = (column.reshape(-1, ROWS_PER_BATCH, ROW) for column in (tokens, ids, positions))
        return _add_packed(zip(*columns, strict=True))

    return run


def numpy_packing_in_chunks(corpus: Corpus) -> Pass:
    """Plans a whole epoch at once, and fills a few batches at a time, which stay in the cache. It cannot resume."""
    view, offsets, chunk = corpus.tokens.data, corpus.offsets, 8 * ROWS_PER_BATCH * ROW

    def batches(epoch: int) -> Any:
        order = np.random.default_rng(epoch).permutation(len(offsets) - 1)
        ends = np.diff(offsets)[order].cumsum()
        cuts = np.union1d(ends, np.arange(0, ends[-1], ROW))
        starts, lengths = cuts[:-1], np.diff(cuts)
        sources = starts + (offsets[order + 1] - ends)[ends.searchsorted(starts, "right")]
        for first, stop in itertools.pairwise(starts.searchsorted(np.arange(0, ends[-1] + chunk, chunk))):
            some, counts = sources[first:stop], lengths[first:stop]
            pieces = [view[a:b] for a, b in zip(some.tolist(), (some + counts).tolist(), strict=True)]
            tokens = np.frombuffer(b"".join(pieces), np.int32)
            ids = np.arange(first, stop, dtype=np.int32).repeat(counts)
            begins = (starts[first:stop] % ROW).astype(np.int32).repeat(counts)
            columns = tokens, ids, np.arange(ROW, dtype=np.int32) - begins.reshape(-1, ROW)
            yield from zip(*(column.reshape(-1, ROWS_PER_BATCH, ROW) for column in columns), strict=True)

    return lambda epoch: _add_packed(batches(epoch))


def jax_packing(corpus: Corpus) -> Pass:
    """Finds each token's sequence by a running count of the starts in its row, for a whole epoch at once."""

    @jax.jit
    def pack(corpus: Corpus, order: Any) -> Any:
        lengths = jnp.diff(corpus.offsets)[order]
        starts, places = lengths.cumsum() - lengths, jnp.arange(len(corpus.tokens)).reshape(-1, ROW)
        marks = jnp.zeros(places.size, np.int32).at[starts].set(1, unique_indices=True).reshape(-1, ROW)
        ids = marks.cumsum(1) + jnp.searchsorted(starts, places[:, :1]) - 1
        steps = places - starts.take(ids, mode="clip")
        tokens = corpus.tokens.take(corpus.offsets[order].take(ids, mode="clip") + steps, mode="clip")
        columns = tokens, ids, jnp.minimum(steps, jnp.arange(ROW)[None])
        return [column.reshape(-1, ROWS_PER_BATCH, ROW) for column in columns]

    def run(epoch: int) -> Any:
        order = np.random.default_rng(epoch).permutation(len(corpus.offsets) - 1)
        return _add_packed(zip(*jax.device_get(pack(corpus, order)), strict=True))

    corpus = jax.device_put(corpus)
    return run


def tf_data_packing(corpus: Corpus) -> Pass:
    import tensorflow as tf

    ragged, count = tf.RaggedTensor.from_row_splits(*corpus), len(corpus.offsets) - 1

    def join(some: Any) -> Any:
        sequences = tf.gather(ragged, some)
        return sequences.values, tf.ragged.range(sequences.row_lengths()).values

    def cut(tokens: Any, positions: Any) -> Any:
        positions = tf.minimum(tf.reshape(positions, (-1, ROW)), tf.range(ROW, dtype=tf.int64))
        return tf.reshape(tokens, (-1, ROW)), tf.cumsum(tf.cast(positions == 0, tf.int32), 1), positions

    data = tf.data.Dataset.range(count).shuffle(count).batch(256).map(join).rebatch(ROW * ROWS_PER_BATCH)
    return lambda epoch: _add_packed(data.map(cut).prefetch(tf.data.AUTOTUNE).as_numpy_iterator())


def grain_packing(corpus: Corpus) -> Pass:
    import grain

    source = grain.MapDataset.source([{"tokens": sequence} for sequence in corpus.sequences()])

    def run(epoch: int) -> Any:
        data = source.shuffle(epoch).to_iter_dataset(grain.ReadOptions(0, 0))
        data = grain.experimental.ConcatThenSplitIterDataset(data, length_struct={"tokens": ROW})
        return _add_packed(
            (batch["tokens"], batch["tokens_segment_ids"], batch["tokens_positions"])
            for batch in data.batch(ROWS_PER_BATCH)
        )

    return run


def check_packing(corpus: Corpus, results: list[Any]) -> None:
    sequences = len(corpus.offsets) - 1
    for tokens, starts, segments in results:
        assert tokens == corpus.tokens.sum(dtype=np.int64)
        assert sequences < starts == segments < sequences + len(corpus.tokens) // ROW


WORKS = {
    "scalars": Work(
        "A million scalars",
        "scalars",
        save_count,
        lambda folder: int(np.load(folder / "count.npy")),
        int,
        check_scalars,
        {
            "jaxflow": Contender(jaxflow_scalars, ("jaxflow",)),
            "NumPy by hand": Contender(numpy_scalars),
            "tf.data": Contender(tf_data_scalars, ("tensorflow",), share=SLOW_SHARE),
            "Grain": Contender(grain_scalars, ("grain",), share=SLOW_SHARE),
        },
        [Bound("per second", least=2e6)],
    ),
    "tokens": Work(
        "Packed token sequences",
        "tokens",
        save_corpus,
        lambda folder: Corpus(**np.load(folder / "corpus.npz")),
        lambda corpus: len(corpus.tokens),
        check_packing,
        {
            "jaxflow": Contender(jaxflow_packing, ("jaxflow",)),
            "JAX by hand": Contender(jax_packing),
            "NumPy by hand": Contender(numpy_packing),
            "NumPy in chunks": Contender(numpy_packing_in_chunks),
            "tf.data, expert": Contender(tf_data_packing, ("tensorflow",)),
            "Grain": Contender(grain_packing, ("grain",)),
        },
        [faster(4, "tf.data, expert"), faster(15, "Grain"), faster(1.25, "NumPy by hand")],
    ),
}
