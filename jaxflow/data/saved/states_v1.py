"""Turning the host cursor of a version 1 state into one of today, both as JSON.

Version 1 kept host elements in `held` nodes, and had other cursors for `pack`, buckets and minibatches.
Each of those has a shape that no other cursor had, so no stage need be asked.
"""

from jaxflow.core.aliases import Json


def migrated(node: Json) -> Json:
    match node:
        case {"held": [_, {"objects": slots, "shape": shape}]}:
            return {"rows": list(map(_row, slots)), "shape": shape}
        case [outer, position, [address, inner, scratch], {"fault": _} as fault]:  # inside a flat_map
            return [migrated(outer), position, [migrated(address), migrated(inner), scratch], fault]
        case [inner, {"dtype": _} as used, {"scratch": _}]:  # pack
            return [_lookahead(inner, used)]
        case [inner, used, weight, {"scratch": _}]:  # minibatches
            return [_lookahead(inner, used), weight]
        case [inner, [{"objects": _}, *_] as waiting, ready]:  # buckets, which are sorted again
            groups = [batch for _, batch in ready] + waiting
            rows = [leaves for group in groups for _, leaves in group["objects"]]
            return [migrated(inner), {"rows": rows, "shape": [len(rows)]}, {"scratch": True}]
        case list():
            return list(map(migrated, node))
    return node


def _row(slot: Json) -> Json:
    match slot:
        case [None, leaves]:
            return leaves
        case [bucket, {"objects": elements, "shape": shape}]:  # a bucket's batch
            fields = zip(*(leaves for _, leaves in elements), strict=True)
            return [bucket, *({"objects": list(field), "shape": shape} for field in fields)]
    return slot  # a blank, or an error


def _lookahead(cursor: Json, used: Json) -> Json:
    return {"lookahead": [migrated(cursor), used]}
