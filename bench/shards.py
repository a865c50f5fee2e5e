"""A shuffled pass over Parquet shards of real text, from a disk and from a bucket."""

import contextlib
import functools
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench import corpus
from bench.far_bucket import URL, FarBucket, free_port, obstore_options, s3fs_options
from bench.process import Process, open_replies
from bench.work import Bound, Contender, Pass, Work, faster

SHARD, ROW_GROUP, BUFFER, BATCH, LANES = 10_000, 1000, 10_000, 256, 4
# An accelerator's step, during which the host is free.
STEP_SECONDS = 0.005


class Shards(NamedTuple):
    folder: Path
    rows: int
    characters: int

    @property
    def paths(self) -> list[str]:
        return sorted(map(str, self.folder.glob("*.parquet")))


def save_shards(rows: int, folder: Path, scale: float) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    texts = corpus.mixed_documents(rows * scale)
    for start in range(0, len(texts), SHARD):
        part = texts[start : start + SHARD]
        table = pa.table({"id": np.arange(start, start + len(part)), "text": part})
        pq.write_table(table, folder / f"{start // SHARD:05}.parquet", row_group_size=ROW_GROUP)
    np.save(folder / "totals.npy", [len(texts), sum(map(len, texts))])


def load_shards(folder: Path) -> Shards:
    return Shards(folder, *np.load(folder / "totals.npy").tolist())


def consume(batches: Iterable[tuple[Sequence[int], Sequence[str]]], pause: float = 0) -> list[int]:
    """The rows, the sum of their ids, their characters, and a hash of their order."""
    rows = total = characters = order = 0
    for ids, texts in batches:
        rows, total, characters = rows + len(ids), total + int(np.sum(ids)), characters + sum(map(len, texts))
        order = (31 * order + int(ids[0])) % 2**31
        if pause:
            time.sleep(pause)
    return [rows, total, characters, order]


def check_shards(shards: Shards, results: list[Any]) -> None:
    for result in results:
        assert result[:3] == [shards.rows, shards.rows * (shards.rows - 1) // 2, shards.characters]
    assert len({result[3] for result in results}) > 1, "Every pass had the same order."


def _jaxflow_pass(pattern: str, options: dict[str, Any] | None = None, pause: float = 0) -> Pass:
    import jaxflow as jf

    data = jf.io.read_parquet(pattern, lazy=True, storage_options=options).block_shuffle(BUFFER).batch(BATCH)
    return lambda epoch: consume(((b["id"], b["text"]) for b in data.as_numpy_iterator(epoch=epoch)), pause)


def from_disk(shards: Shards, pause: float = 0) -> Pass:
    return _jaxflow_pass(f"{shards.folder}/*.parquet", None, pause)


def pyarrow_by_hand(shards: Shards) -> Pass:
    """Row groups in random order, and the rows of each ten of them. It cannot resume."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    files = [pq.ParquetFile(path) for path in shards.paths]
    groups = [(file, number) for file in files for number in range(file.num_row_groups)]

    def batches(epoch: int) -> Iterable[Any]:
        rng = np.random.default_rng(epoch)
        for chosen in np.array_split(rng.permutation(len(groups)), -(-len(groups) * ROW_GROUP // BUFFER)):
            table = pa.concat_tables(groups[i][0].read_row_group(groups[i][1]) for i in chosen)
            for batch in table.take(rng.permutation(len(table))).to_batches(BATCH):
                yield batch["id"].to_numpy(), batch["text"].to_numpy(zero_copy_only=False)

    return lambda epoch: consume(batches(epoch))


def hugging_face(shards: Shards) -> Pass:
    import datasets

    # It would sleep for five seconds after each pass, which a real corpus would not notice.
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    data = datasets.load_dataset(
        "parquet", data_files=shards.paths, split="train", streaming=True, cache_dir=shards.folder / "cache"
    )
    return lambda epoch: consume(
        (batch["id"], batch["text"]) for batch in data.shuffle(epoch, buffer_size=BUFFER).iter(BATCH)
    )


def lit_data(shards: Shards) -> Pass:
    import litdata
    from litdata.streaming.item_loader import ParquetLoader

    litdata.index_parquet_dataset(str(shards.folder))
    data = litdata.StreamingDataset(str(shards.folder), item_loader=ParquetLoader(), shuffle=True)

    def batches(epoch: int) -> Iterable[Any]:
        data.set_epoch(epoch + 1)
        ids, texts = [], []
        for row in data:
            ids.append(row["id"])
            texts.append(row["text"])
            if len(ids) == BATCH:
                yield ids, texts
                ids, texts = [], []
        yield from [(ids, texts)] * bool(ids)

    return lambda epoch: consume(batches(epoch))


_bucket = functools.cache(FarBucket)


def through_s3fs(shards: Shards, pause: float = 0) -> Pass:
    return _jaxflow_pass(f"{URL}/*.parquet", s3fs_options(_bucket(shards.folder).port), pause)


def through_obstore(shards: Shards, pause: float = 0) -> Pass:
    import obstore.fsspec

    obstore.fsspec.register("s3")
    return _jaxflow_pass(f"{URL}/*.parquet", obstore_options(_bucket(shards.folder).port), pause)


def bytes_over_processes(shards: Shards) -> dict[str, float]:
    """What the processes of a distributed run fetch in all, to open and read the files, over the files' size."""
    bucket, size, figures = _bucket(shards.folder), sum(Path(p).stat().st_size for p in shards.paths), {}
    for count in 1, 2, 4:
        before, arguments = bucket.bytes_sent(), (count, free_port(), bucket.port)
        with contextlib.ExitStack() as stack:
            readers = [
                Process(
                    sys.executable, {"JAX_PLATFORMS": "cpu"}, "bench.shards", index, *arguments, grouped=True
                )
                for index in range(count)
            ]
            for reader in readers:
                stack.callback(reader.kill)
            assert sum(reader.reply(300) for reader in readers) == shards.characters
        figures[f"bytes fetched ÷ stored, by {count}"] = (bucket.bytes_sent() - before) / size
    return figures


def _read_own_share(index: int, count: int, coordinator_port: int, bucket_port: int) -> int:
    """The characters in this process's rows of each batch."""
    import jax

    import jaxflow as jf

    address = f"127.0.0.1:{coordinator_port}"
    jax.distributed.initialize(
        address, count, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    rows = jf.io.read_parquet(f"{URL}/*.parquet", storage_options=s3fs_options(bucket_port))
    lengths = rows.host_map(lambda batch: np.int32([*map(len, batch["text"])]), batch_size=BATCH)
    data = lengths.block_shuffle(BUFFER, lanes=LANES, batch_size=BATCH).batch(BATCH, pad_remainder=True)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
    total = 0
    for batch in data.iterate(sharding=sharding):
        total += int(np.dot(*(np.asarray(each.addressable_data(0)) for each in (batch.data, batch.mask))))
    jax.distributed.shutdown()
    return total


def _work(title: str, rows: int, contenders: dict[str, Contender], targets: list[Any], **more: Any) -> Work:
    prepare = functools.partial(save_shards, rows)
    return Work(
        title, "rows", prepare, load_shards, lambda s: s.rows, check_shards, contenders, targets, **more
    )


def _far_work(title: str, pause: float, *bounds: Bound, **more: Any) -> Work:
    contenders = {
        "jaxflow": Contender(functools.partial(through_s3fs, pause=pause), ("s3fs",), **more),
        "through obstore": Contender(functools.partial(through_obstore, pause=pause), ("s3fs", "obstore")),
        "from disk": Contender(functools.partial(from_disk, pause=pause)),
    }
    targets = [faster(0.9, "from disk"), *bounds]
    return _work(title, 200_000, contenders, targets, grows=False, needs=("pyarrow",), programs=("minio",))


OFFLINE = ("HF_HUB_OFFLINE", "1"), ("HF_DATASETS_OFFLINE", "1"), ("HF_HUB_DISABLE_TELEMETRY", "1")
WORKS = {
    "parquet": _work(
        "A shuffled pass over Parquet shards of text",
        100_000,
        {
            "jaxflow": Contender(from_disk, ("pyarrow",)),
            "pyarrow by hand": Contender(pyarrow_by_hand, ("pyarrow",)),
            "Hugging Face": Contender(hugging_face, ("datasets",), OFFLINE),
            "LitData": Contender(lit_data, ("litdata", "polars"), (("LITDATA_DISABLE_VERSION_CHECK", "1"),)),
        },
        [faster(1.5, "Hugging Face"), faster(2, "LitData")],
        needs=("pyarrow",),
    ),
    "s3": _far_work(
        "Parquet from S3, 30 ms away",
        0,
        *(Bound(f"bytes fetched ÷ stored, by {count}", most=1.1) for count in (1, 2, 4)),
        figures=bytes_over_processes,
    ),
    "s3-steps": _far_work("Parquet from S3, 30 ms away, into steps of 5 ms", STEP_SECONDS),
}

if __name__ == "__main__":
    open_replies()(_read_own_share(*map(int, sys.argv[1:])))
