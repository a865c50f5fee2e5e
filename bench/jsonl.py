"""A shuffled pass over JSONL shards of real text."""

import functools
import json
import os
import random
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from bench import corpus
from bench.shards import BATCH, BUFFER, OFFLINE, SHARD, Shards, check_shards, consume, load_shards
from bench.work import Contender, Pass, Work, faster

ROWS = 100_000


def save_shards(suffix: str, folder: Path, scale: float) -> None:
    texts = corpus.mixed_documents(ROWS * scale)
    for start in range(0, len(texts), SHARD):
        rows = enumerate(texts[start : start + SHARD], start)
        with _opener(suffix)(folder / f"{start // SHARD:05}{suffix}", "wb") as file:
            file.write("".join(json.dumps({"id": n, "text": text}) + "\n" for n, text in rows).encode())
    np.save(folder / "totals.npy", [len(texts), sum(map(len, texts))])


def _opener(name: str) -> Callable[..., Any]:
    if not name.endswith(".zst"):
        return open
    import zstandard

    return zstandard.open


def _paths(shards: Shards) -> list[str]:
    return sorted(map(str, shards.folder.glob("*.jsonl*")))


def jaxflow_pass(shards: Shards) -> Pass:
    """The first process builds the index, and the others find it, as later runs would."""
    import jaxflow as jf

    os.environ["JAXFLOW_CACHE"] = str(shards.folder / "cache")
    data = jf.io.read_jsonl(_paths(shards)).block_shuffle(BUFFER).batch(BATCH)
    return lambda epoch: consume((b["id"], b["text"]) for b in data.as_numpy_iterator(epoch=epoch))


def by_hand(shards: Shards) -> Pass:
    """Shards in random order, and the lines of each, through `json`. It cannot resume."""

    def batches(epoch: int) -> Iterable[Any]:
        draw, paths = random.Random(epoch), _paths(shards)
        for path in draw.sample(paths, len(paths)):
            with _opener(path)(path, "rb") as file:
                lines = file.read().split(b"\n")[:-1]
            draw.shuffle(lines)
            for start in range(0, len(lines), BATCH):
                rows = list(map(json.loads, lines[start : start + BATCH]))
                yield [row["id"] for row in rows], [row["text"] for row in rows]

    return lambda epoch: consume(batches(epoch))


def hugging_face(shards: Shards) -> Pass:
    import datasets

    data = datasets.load_dataset(
        "json", data_files=_paths(shards), split="train", streaming=True, cache_dir=shards.folder / "cache"
    )
    return lambda epoch: consume(
        (batch["id"], batch["text"]) for batch in data.shuffle(epoch, buffer_size=BUFFER).iter(BATCH)
    )


def _work(title: str, suffix: str, *needs: str) -> Work:
    contenders = {
        "jaxflow": Contender(jaxflow_pass, ("msgspec",)),
        "json by hand": Contender(by_hand),
        "Hugging Face": Contender(hugging_face, ("datasets",), OFFLINE),
    }
    prepare, targets = functools.partial(save_shards, suffix), [faster(1.25, "Hugging Face")]
    return Work(
        title, "rows", prepare, load_shards, lambda s: s.rows, check_shards, contenders, targets, needs=needs
    )


WORKS = {
    "jsonl": _work("A shuffled pass over JSONL shards of text", ".jsonl"),
    "jsonl-zstd": _work("A shuffled pass over JSONL shards of text, in zstd", ".jsonl.zst", "zstandard"),
}
