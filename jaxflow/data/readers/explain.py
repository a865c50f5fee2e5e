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

    def lines(stage: Stage, indent: str) -> list[tuple[str, ...]]:
        deeper = indent + "  " * (len(stage.inputs) > 1)
        access = "stream" if stage.extent.is_stream else "indexed"
        where = "host" if stage.traits.host_reason or stage.traits.prefers_host else "device"
        remark = f"<- every process reads all records: {causes[stage]}" if stage in causes else ""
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
