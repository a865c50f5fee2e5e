"""Readers and writers of files."""

from jaxflow.io.crops import decode_random_crop
from jaxflow.io.csv import read_csv
from jaxflow.io.ctf import read_ctf
from jaxflow.io.ctf_writer import write_ctf
from jaxflow.io.folders import class_names
from jaxflow.io.idx import read_idx, read_mnist, write_idx
from jaxflow.io.image_map import read_image_map
from jaxflow.io.images import decode_image, read_image_folder
from jaxflow.io.jsonl import read_jsonl
from jaxflow.io.npy import read_npy
from jaxflow.io.opening import DataWarning
from jaxflow.io.parquet import read_parquet
from jaxflow.io.streams import Stream
from jaxflow.io.text import read_text_folder, read_text_lines
from jaxflow.io.tfrecord import read_tfrecord
from jaxflow.io.webdataset import read_webdataset

__all__ = [
    "DataWarning",
    "Stream",
    "class_names",
    "decode_image",
    "decode_random_crop",
    "read_csv",
    "read_ctf",
    "read_idx",
    "read_image_folder",
    "read_image_map",
    "read_jsonl",
    "read_mnist",
    "read_npy",
    "read_parquet",
    "read_text_folder",
    "read_text_lines",
    "read_tfrecord",
    "read_webdataset",
    "write_ctf",
    "write_idx",
]
