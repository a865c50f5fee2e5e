"""Tokenising real text once, and saving the tokens."""

import itertools
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.corpus import mixed_documents
from bench.work import Contender, Pass, Work, within

DOCUMENTS, FILES, BATCH, MODEL = 30_000, 4, 256, "distilbert/distilgpt2"
# The tokeniser gets one thread, so that nothing can hide behind it on another core.
ONE_THREAD = (("TOKENIZERS_PARALLELISM", "false"),)


class Corpus(NamedTuple):
    folder: Path
    texts: list[str]
    tokenizer: Any


def write_corpus(folder: Path, scale: float) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    import tokenizers

    texts = mixed_documents(DOCUMENTS * scale)
    for number, rows in enumerate(np.array_split(np.array(texts, object), FILES)):
        pq.write_table(pa.table({"text": rows}), folder / f"{number}.parquet", row_group_size=1000)
    tokenizers.Tokenizer.from_pretrained(MODEL).save(str(folder / "tokenizer.json"))


def load_corpus(folder: Path) -> Corpus:
    import pyarrow.parquet as pq
    import tokenizers

    texts = pq.read_table(sorted(folder.glob("*.parquet")))["text"].to_pylist()
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from version 1.0 on
        tokenizers.set_max_threads(1)
        tokenizer = tokenizer.compile()
    return Corpus(folder, texts, tokenizer)


def jaxflow_saving(corpus: Corpus) -> Pass:
    """From Parquet files to shards on disk, with all that `save` does to be safe."""
    import jaxflow as jf

    tokenizer = corpus.tokenizer

    def tokenize(rows: dict[str, Any]) -> jf.Ragged:
        return jf.Ragged.from_list([each.ids for each in tokenizer.encode_batch(list(rows["text"]))])

    def run(epoch: int) -> str:
        folder = tempfile.mkdtemp(dir=corpus.folder)
        text = jf.io.read_parquet(corpus.folder / "*.parquet", lazy=True)
        text.host_map(tokenize, 1, batch_size=BATCH).save(folder)
        return folder

    return run


def by_hand(corpus: Corpus) -> Pass:
    """The same files in and out, with no checksum, no sync and no way to carry on."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema({"value": pa.large_list(pa.int64())})

    def run(epoch: int) -> str:
        folder = tempfile.mkdtemp(dir=corpus.folder)
        for path in sorted(corpus.folder.glob("*.parquet")):
            with pa.ipc.new_file(f"{folder}/{path.stem}.arrow", schema) as writer:
                for batch in pq.ParquetFile(path).iter_batches(BATCH, use_threads=False):
                    ids = [each.ids for each in corpus.tokenizer.encode_batch(batch["text"].to_pylist())]
                    writer.write_batch(pa.record_batch([ids], schema))
        return folder

    return run


def tokeniser_alone(corpus: Corpus) -> Pass:
    """The text is already in memory, and the tokens are only counted."""
    return lambda epoch: sum(map(len, _tokens(corpus)))


def _tokens(corpus: Corpus) -> Iterable[list[int]]:
    batches = (corpus.texts[start : start + BATCH] for start in range(0, len(corpus.texts), BATCH))
    return (each.ids for each in itertools.chain.from_iterable(map(corpus.tokenizer.encode_batch, batches)))


def check_tokens(corpus: Corpus, results: list[Any]) -> None:
    import pyarrow.dataset

    expected = list(_tokens(corpus))
    for result in (results[0], results[-1]):
        if isinstance(result, str):
            assert pyarrow.dataset.dataset(result, format="arrow").to_table()["value"].to_pylist() == expected
        else:
            assert result == sum(map(len, expected))


WORKS = {
    "tokenising": Work(
        "Tokenising Parquet text with GPT-2's BPE, and saving the tokens",
        "documents",
        write_corpus,
        load_corpus,
        lambda corpus: len(corpus.texts),
        check_tokens,
        {
            "jaxflow": Contender(jaxflow_saving, environment=ONE_THREAD),
            "by hand": Contender(by_hand, environment=ONE_THREAD),
            "tokeniser alone": Contender(tokeniser_alone, environment=ONE_THREAD),
        },
        [within(1.1, "tokeniser alone")],
        grows=False,
        needs=("tokenizers", "huggingface_hub", "pyarrow"),
    )
}
