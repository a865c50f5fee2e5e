"""Saved tokens of three sources: shuffle, mix, pack whole documents, batch. And resuming that."""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench import corpus
from bench.work import Bound, Contender, Pass, Work, faster, within

ROW, ROWS_PER_BATCH, GROUP = 1024, 8, 4096
WEIGHTS = {"dictionary": 0.5, "linux": 0.3, "python": 0.2}
SLOW_SHARE = 0.125
FAR_TOKENS = 10**12
SHARDED = "sharded"


class Tokens(NamedTuple):
    folder: Path
    batches: int

    def documents(self, source: str) -> list[np.ndarray]:
        """For the peers, which are spared the reading of files."""
        with np.load(self.folder / f"{source}.npz") as arrays:
            return np.split(arrays["tokens"], arrays["offsets"][1:-1])


class Packed(NamedTuple):
    batches: int
    fullness: float
    promised: float = 0.9


def save_tokens(folder: Path, scale: float) -> None:
    """Words and signs stand for tokens, since only the documents' lengths matter here."""
    import jaxflow as jf

    vocabulary: dict[str, int] = defaultdict(itertools.count(1).__next__)
    for source in WEIGHTS:
        texts = itertools.islice(itertools.cycle(corpus.documents(source)), max(int(12_000 * scale), 100))
        ids = ([vocabulary[word] for word in re.findall(r"\w+|[^\w\s]", text)[:ROW]] for text in texts)
        sequences = jf.Ragged.from_list(np.array(each, np.int32) for each in ids if each)
        np.savez(folder / f"{source}.npz", tokens=sequences.values, offsets=sequences.offsets)
        data = jf.Dataset.from_tensor_slices(sequences)
        data.save(folder / source)
        # What a function has computed is saved in up to 64 shards, however little it is.
        data.host_map(lambda ids: ids).save(folder / SHARDED / source)
    np.save(folder / "batches.npy", 8 * max(int(80 * scale), 1))


def load_tokens(folder: Path) -> Tokens:
    return Tokens(folder, int(np.load(folder / "batches.npy")))


def _packed(batches: Iterable[tuple[np.ndarray, np.ndarray]], count: float) -> Packed:
    """Takes `count` batches of tokens and positions. No token is 0."""
    seen = real = 0
    for tokens, positions in itertools.islice(batches, int(count)):
        assert tokens.shape == positions.shape == (ROWS_PER_BATCH, ROW)
        seen, real = seen + 1, real + np.count_nonzero(tokens)
    return Packed(seen, real / (seen * ROWS_PER_BATCH * ROW))


def check_packed(tokens: Tokens, results: list[Packed]) -> None:
    for batches, fullness, promised in results:
        assert batches in (tokens.batches, tokens.batches * SLOW_SHARE)
        assert fullness >= promised, f"Rows are {fullness:.2%} full."


def _saved(tokens: Tokens) -> dict[str, Any]:
    import jaxflow as jf

    return {source: jf.Dataset.load(tokens.folder / source) for source in WEIGHTS}


def _mixed_then_packed(tokens: Tokens) -> Any:
    import jaxflow as jf

    mixture = jf.Dataset.mix({name: each.shuffle() for name, each in _saved(tokens).items()}, WEIGHTS)
    return mixture.pack(ROW, split=False).batch(ROWS_PER_BATCH)


def _reading(data: Any, tokens: Tokens) -> Pass:
    def run(epoch: int) -> Packed:
        batches = ((each["tokens"], each["positions"]) for each in data.as_numpy_iterator(epoch=epoch))
        return _packed(batches, tokens.batches)._replace(promised=0.995)

    return run


def jaxflow_whole(tokens: Tokens) -> Pass:
    return _reading(_mixed_then_packed(tokens), tokens)


def jaxflow_sharded(tokens: Tokens) -> Pass:
    return jaxflow_whole(tokens._replace(folder=tokens.folder / SHARDED))


def jaxflow_cutting(tokens: Tokens) -> Pass:
    import jaxflow as jf

    parts = [each.shuffle().repeat() for each in _saved(tokens).values()]
    mixture = jf.Dataset.sample_from_datasets(parts, list(WEIGHTS.values()))
    return _reading(mixture.pack(ROW).batch(ROWS_PER_BATCH), tokens)


def by_hand(tokens: Tokens) -> Pass:
    """Best fit in decreasing order, with each document copied straight into its place."""
    sources, ramp = [tokens.documents(source) for source in WEIGHTS], np.arange(ROW, dtype=np.int32)

    def shuffled(documents: list[np.ndarray], rng: np.random.Generator) -> Iterator[np.ndarray]:
        while True:
            yield from map(documents.__getitem__, rng.permutation(len(documents)).tolist())

    def batches(rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        streams, rows = [shuffled(each, rng) for each in sources], np.zeros((3, 0, ROW), np.int32)
        while True:
            drawn = rng.choice(len(streams), GROUP, p=list(WEIGHTS.values())).tolist()
            documents = sorted((next(streams[source]) for source in drawn), key=len, reverse=True)
            rooms, places, count = [], [], rows.shape[1]
            for length in map(len, documents):
                if (at := bisect.bisect_left(rooms, (length,))) < len(rooms):
                    room, row, segment = rooms.pop(at)
                else:
                    room, row, segment, count = ROW, count, 1, count + 1
                places.append((row, ROW - room, ROW - room + length, segment))
                bisect.insort(rooms, (room - length, row, segment + 1))
            left_over, rows = rows, np.zeros((3, count, ROW), np.int32)
            rows[:, : left_over.shape[1]] = left_over
            ids, segments, positions = rows
            for document, (row, start, stop, segment) in zip(documents, places, strict=True):
                ids[row, start:stop], segments[row, start:stop] = document, segment
                positions[row, start:stop] = ramp[: stop - start]
            whole = count - count % ROWS_PER_BATCH
            yield from zip(*rows[::2, :whole].reshape(2, -1, ROWS_PER_BATCH, ROW), strict=True)
            rows = rows[:, whole:]

    return lambda epoch: _packed(batches(np.random.default_rng(epoch)), tokens.batches)


def grain_first_fit(tokens: Tokens) -> Pass:
    import grain

    sources = [grain.MapDataset.source([{"ids": ids} for ids in tokens.documents(name)]) for name in WEIGHTS]

    def run(epoch: int) -> Packed:
        data = grain.MapDataset.mix(
            [each.shuffle(epoch).repeat() for each in sources], list(WEIGHTS.values())
        )
        data = grain.experimental.FirstFitPackIterDataset(
            data.to_iter_dataset(grain.ReadOptions(0, 0)), length_struct={"ids": ROW}, num_packing_bins=128
        )
        batches = ((each["ids"], each["ids_positions"]) for each in data.batch(ROWS_PER_BATCH))
        return _packed(batches, tokens.batches * SLOW_SHARE)

    return run


def _zephon_pipelines(tokens: Tokens) -> Any:
    from zephon import Pipeline
    from zephon.io import Dataset, InMemoryShard
    from zephon.work import StaticMixtureWorkSource

    shards = {name: InMemoryShard([{"ids": ids} for ids in tokens.documents(name)]) for name in WEIGHTS}
    datasets = [Dataset.from_dict(name, {0: shard}) for name, shard in shards.items()]

    def pipeline(seed: int) -> Any:
        work = StaticMixtureWorkSource(
            datasets, WEIGHTS, chunk_size=1024, seed=seed, shuffle_within_shard=True, stop_after_passes=None
        )
        rows = Pipeline(work).pack_flat(ROW, num_bins=32, algorithm="best_fit", pad_token_id=0)
        return rows.batch(ROWS_PER_BATCH).options(runner="inline")

    return pipeline


def _zephon_batches(pipeline: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for batch in pipeline:
        arrays = batch.to_training(dtype=np.int32)
        yield arrays["input_ids"], arrays["positions"]


def zephon_best_fit(tokens: Tokens) -> Pass:
    pipeline = _zephon_pipelines(tokens)
    return lambda epoch: _packed(_zephon_batches(pipeline(epoch)), tokens.batches * SLOW_SHARE)


def jaxflow_resuming(tokens: Tokens) -> Pass:
    """Both resumes in mid-pass and skips 10¹² tokens. Rows can be skipped where each source is packed first."""
    import jaxflow as jf

    iterator = _mixed_then_packed(tokens).as_numpy_iterator()
    for _ in range(tokens.batches // 2):
        next(iterator)
    state, expected = iterator.get_state(), next(iterator)["tokens"]
    parts = {name: each.pack(ROW, split=False).shuffle() for name, each in _saved(tokens).items()}
    rows = jf.Dataset.mix(parts, WEIGHTS).batch(ROWS_PER_BATCH)

    def run(epoch: int) -> bool:
        resumed = _mixed_then_packed(tokens).as_numpy_iterator()
        resumed.set_state(state)
        far = next(rows.skip(FAR_TOKENS // (ROW * ROWS_PER_BATCH) + epoch).as_numpy_iterator())
        return (next(resumed)["tokens"] == expected).all() and far["tokens"][:, 0].all()

    return run


def zephon_resuming(tokens: Tokens) -> Pass:
    pipeline = _zephon_pipelines(tokens)
    batches = _zephon_batches(first := pipeline(0))
    for _ in range(tokens.batches // 2):
        next(batches)
    state, expected = first.checkpoint(), next(batches)[0]

    def run(epoch: int) -> bool:
        resumed = pipeline(0)
        resumed.restore(state)
        return (next(_zephon_batches(resumed))[0] == expected).all()

    return run


def check_resumed(tokens: Tokens, results: list[bool]) -> None:
    assert all(results)


WORKS = {
    "mixture": Work(
        "Saved tokens of three sources, mixed and packed whole",
        "tokens",
        save_tokens,
        load_tokens,
        lambda tokens: tokens.batches * ROWS_PER_BATCH * ROW,
        check_packed,
        {
            "jaxflow": Contender(jaxflow_whole, ("jaxflow",)),
            "jaxflow, 64 shards a source": Contender(jaxflow_sharded, ("jaxflow",)),
            "jaxflow, cutting documents": Contender(jaxflow_cutting, ("jaxflow",)),
            "NumPy by hand": Contender(by_hand),
            "Grain": Contender(grain_first_fit, ("grain",), share=SLOW_SHARE),
            "Zephon": Contender(zephon_best_fit, ("zephon",), share=SLOW_SHARE),
        },
        [faster(10, "Grain"), faster(10, "Zephon"), within(1.25, "NumPy by hand")],
    ),
    "mixture-resume": Work(
        "Resuming a packed mixture",
        "resumes",
        save_tokens,
        load_tokens,
        lambda tokens: 1,
        check_resumed,
        {
            "jaxflow": Contender(jaxflow_resuming, ("jaxflow",)),
            "Zephon": Contender(zephon_resuming, ("zephon",)),
        },
        [Bound("seconds", most=0.2)],
    ),
}
