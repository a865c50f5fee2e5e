"""Every piece of work, by name."""

from bench import (
    files,
    graphs,
    in_memory,
    jsonl,
    mixtures,
    overheads,
    photographs,
    pretraining,
    rand_augment,
    records,
    sampling,
    saving,
    shards,
    training,
    workers,
)

WORKS = (
    in_memory.WORKS
    | records.WORKS
    | workers.WORKS
    | files.WORKS
    | photographs.WORKS
    | rand_augment.WORKS
    | training.WORKS
    | pretraining.WORKS
    | overheads.WORKS
    | graphs.WORKS
    | sampling.WORKS
    | saving.WORKS
    | shards.WORKS
    | jsonl.WORKS
    | mixtures.WORKS
)
