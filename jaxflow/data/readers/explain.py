"""`explain`: a pipeline as a table."""

import jax

from jaxflow.data.protocol.extent import INFINITE, UNKNOWN
from jaxflow.data.protocol.stage import Stage, walk
from jaxflow.data.readers.sharing import unshared

_LENGTHS = {INFINITE: "INFINITE", UNKNOWN: "UNKNOWN"}


def length_text(length: int) -> str:
    return _LENGTHS.get(length, str(length))


def explain(stage: Stage) -> str:
    # In one process, a pipeline that is yet to be batched is not worth a remark.
    is_batched = jax.process_count() > 1 or any(
        each.name in ("window", "padded_batch") for each in walk(stage)
    )
    causes = unshared(stage) if is_batched else {}

    held_back = _held_back(stage)

    def lines(stage: Stage, indent: str) -> list[tuple[str, ...]]:
        deeper = indent + "  " * (len(stage.inputs) > 1)
        access = "stream" if stage.extent.is_stream else "indexed"
        where = "host" if stage.traits.host_reason or stage.traits.prefers_host else "device"
        remark = f"<- every process reads all records: {causes[stage]}" if stage in causes else ""
        if stage in held_back and not remark:
            remark = "<- runs on the accelerator only if its input has an element_spec"
        own = (
            indent + stage.describe(),
            length_text(stage.extent.sure_length),
            access,
            where,
            str(stage.spec),
            remark,
        )
        return [*(line for each in stage.inputs for line in lines(each, deeper)), own]

    rows = lines(stage, "")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _held_back(last: Stage) -> list[Stage]:
    """The maps just before a batch that cannot be left to the reader, since their input's sizes are only guessed."""
    maps = []
    for stage in walk(last):
        if stage.name == "window":
            while (stage := stage.inputs[0]).name in ("map", "random_map") and stage.shapes.guessed:
                maps.append(stage)
    return maps
