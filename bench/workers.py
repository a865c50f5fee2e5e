"""Plain Python on real text: what `host_map` adds to its function, and what threads and processes gain."""

import functools
import json
import multiprocessing
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from bench.corpus import mixed_documents
from bench.work import Adds, Contender, Pass, Work, faster, within

SECONDS_A_RECORD = 0.5e-3
# One core would take 20 seconds for each pass, so it reads a part.
ONE_CORE_SHARE = 0.1


def _totals(numbers: Iterable[Any]) -> tuple[int, int]:
    count = total = 0
    for number in numbers:
        count, total = count + 1, total + int(number)
    return count, total


class Lines(NamedTuple):
    path: Path
    lines: list[str]


def save_lines(folder: Path, scale: float) -> None:
    with open(folder / "documents.jsonl", "w", encoding="utf-8") as file:
        for number, text in enumerate(mixed_documents(50_000 * scale)):
            print(json.dumps({"id": number, "text": text, "score": number / 7}), file=file)


def load_lines(folder: Path) -> Lines:
    return Lines(path := folder / "documents.jsonl", path.read_text("utf-8").split("\n")[:-1])


def jaxflow_parsing(inputs: Lines) -> Pass:
    import jaxflow as jf

    data = jf.io.read_text_lines(inputs.path).host_map(json.loads)
    return lambda _: _totals(len(row["text"]) for row in data.as_numpy_iterator())


def parsing_in_the_loop(inputs: Lines) -> Pass:
    import jaxflow as jf

    lines = jf.io.read_text_lines(inputs.path)
    return lambda _: _totals(len(row["text"]) for row in map(json.loads, lines.as_numpy_iterator()))


def parsing_alone(inputs: Lines) -> Pass:
    return lambda _: _totals(len(row["text"]) for row in map(json.loads, inputs.lines))


def check_parsing(inputs: Lines, results: list[Any]) -> None:
    expected = _totals(map(len, mixed_documents(len(inputs.lines))))
    assert all(tuple(result) == expected for result in results)


def checksum(text: str, steps: int) -> int:
    """Pure Python, which takes as long for any text."""
    total, size = 0, len(text)
    for step in range(steps):
        total = (total * 31 + ord(text[step % size])) % 65_521
    return total


class Texts(NamedTuple):
    texts: list[str]
    steps: int


def save_texts(count: int, folder: Path, scale: float) -> None:
    """With the number of steps that takes `SECONDS_A_RECORD` on this machine."""
    texts, began = mixed_documents(count * scale), time.process_time()
    for text in texts[:100]:
        checksum(text, 5000)
    steps = round(5000 * len(texts[:100]) * SECONDS_A_RECORD / (time.process_time() - began))
    (folder / "texts.json").write_text(json.dumps([texts, steps]))


def jaxflow_checksums(inputs: Texts, prefetch: int = -1, **how: Any) -> Pass:
    import jaxflow as jf

    function = functools.partial(checksum, steps=inputs.steps)
    data = jf.Dataset.from_tensor_slices(inputs.texts).host_map(function, **how).prefetch(prefetch)
    return lambda _: _totals(data.as_numpy_iterator())


def pool_by_hand(inputs: Texts) -> Pass:
    def run(_: int) -> Any:
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            return _totals(pool.imap(functools.partial(checksum, steps=inputs.steps), inputs.texts, 256))

    return run


def one_core(inputs: Texts) -> Pass:
    texts = inputs.texts[: int(len(inputs.texts) * ONE_CORE_SHARE)]
    return lambda _: _totals(checksum(text, inputs.steps) for text in texts)


def check_checksums(inputs: Texts, results: list[Any]) -> None:
    count = results[0][0]
    assert count in (len(inputs.texts), int(len(inputs.texts) * ONE_CORE_SHARE))
    expected = _totals(checksum(text, inputs.steps) for text in inputs.texts[:count])
    assert all(tuple(result) == expected for result in results)


def _checksum_work(title: str, count: int, contenders: dict[str, Contender], target: Any) -> Work:
    return Work(
        title,
        "records",
        functools.partial(save_texts, count),
        lambda folder: Texts(*json.loads((folder / "texts.json").read_text())),
        lambda inputs: len(inputs.texts),
        check_checksums,
        contenders,
        [target],
        grows=False,
    )


def _jaxflow(**how: Any) -> Contender:
    return Contender(functools.partial(jaxflow_checksums, **how), ("jaxflow",))


WORKS = {
    "host-map": Work(
        "Reading lines and parsing them with host_map(json.loads)",
        "records",
        save_lines,
        load_lines,
        lambda inputs: len(inputs.lines),
        check_parsing,
        {
            "jaxflow": Contender(jaxflow_parsing, ("jaxflow",)),
            "the function alone": Contender(parsing_alone),
            "read_text_lines, then the function": Contender(parsing_in_the_loop, ("jaxflow",)),
        },
        [Adds(10, "read_text_lines, then the function"), Adds(10, "the function alone")],
        grows=False,
    ),
    "host-processes": _checksum_work(
        "Pure Python at 0.5 ms a record, on two processes that each pass starts",
        40_000,
        {
            "jaxflow": _jaxflow(num_parallel_calls=2, executor="processes"),
            "a pool by hand": Contender(pool_by_hand),
            "one core": Contender(one_core, share=ONE_CORE_SHARE),
        },
        faster(1.7, "one core"),
    ),
    "host-threads": _checksum_work(
        "Pure Python at 0.5 ms a record, on the threads of AUTOTUNE",
        2000,
        {"jaxflow": _jaxflow(), "no threads": _jaxflow(num_parallel_calls=None, prefetch=0)},
        within(1.03, "no threads"),  # The 3% is for noise.
    ),
}
