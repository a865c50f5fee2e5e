"""A side's own process, started as `SIDE TERMS FOLDER`. It imports JAX or PyTorch, never both."""

import importlib
import importlib.util
import json
import sys
import time
from collections.abc import Callable
from typing import Any

from bench.accelerator.works import SIDES, Sizes, Terms, make_columns
from bench.process import open_replies


def serve(name: str, terms: Terms, folder: str, reply: Callable[[Any], None]) -> None:
    """Warm up, and then time an epoch for each line of standard input, which is "fed" or "ready"."""
    side = SIDES[name]
    if importlib.util.find_spec(side.library) is None:
        return reply({"skipped": f"{side.library} is not installed"})
    sides = importlib.import_module(f"bench.accelerator.{side.library}_sides")
    if obstacle := sides.obstacle(terms):
        return reply({"skipped": obstacle})
    epochs = getattr(sides, side.builder)(terms, make_columns(terms, folder))
    # Every side begins with the same weights on the same batches, so this loss shows that they do one work.
    first_loss = epochs.ready()
    epochs.fed()
    reply({"first loss": first_loss} | epochs.facts())
    for line in sys.stdin:
        epoch = getattr(epochs, line.strip())
        started = time.perf_counter()
        loss = epoch()
        reply({"seconds": time.perf_counter() - started, "loss": loss})


if __name__ == "__main__":
    given = Terms(*json.loads(sys.argv[2]))
    serve(sys.argv[1], given._replace(sizes=Sizes(*given.sizes)), sys.argv[3], open_replies())
