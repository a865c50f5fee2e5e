import gzip
import struct
import zlib

import numpy as np
import pytest

import jaxflow as jf
from jaxflow import Spec
from jaxflow.io import example_wire

crc32c = pytest.importorskip("google_crc32c")
WRITTEN_BY_TENSORFLOW = bytes.fromhex(
    "1800000000000000a37f4b22" + "0a160a140a0161120f1a0d0a0b01ffffffffffffffffff01" + "bc953233"
)


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(tag, body):
    return bytes([tag]) + varint(len(body)) + body


def example(features, packed=True):
    def feature(values):
        if not values:
            return b""
        if isinstance(values[0], bytes):
            return field(0x0A, b"".join(field(0x0A, value) for value in values))
        is_float = isinstance(values[0], float)
        items = [struct.pack("<f", value) if is_float else varint(value) for value in values]
        body = (
            field(0x0A, b"".join(items))
            if packed
            else b"".join((b"\x0d" if is_float else b"\x08") + i for i in items)
        )
        return field(0x12 if is_float else 0x1A, body)

    entries = (
        field(0x0A, field(0x0A, name.encode()) + field(0x12, feature(v))) for name, v in features.items()
    )
    return field(0x0A, b"".join(entries))


def framed(*payloads):
    def checked(data):
        crc = crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(payload))) + checked(payload) for payload in payloads)


def rows(*arguments, **options):
    data = jf.io.read_tfrecord(*arguments, **options).as_numpy_iterator()
    return [
        {name: np.asarray(v, object if isinstance(v, bytes) else None).tolist() for name, v in row.items()}
        for row in data
    ]


def random_records(count):
    draw = np.random.default_rng(0)
    for _ in range(count):
        record = {
            "ints": (
                draw.integers(-(2**63), 2**63, size := draw.integers(4)) >> draw.integers(64, size=size)
            ).tolist(),
            "floats": draw.normal(size=draw.integers(50)).astype("f4").tolist(),
            "bytes": [draw.bytes(draw.integers(200)) for _ in range(draw.integers(3))],
        }
        yield {name: record[name] for name in draw.permutation(list(record))}


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
def test_a_file_of_tensorflows(file_of, pack):
    assert framed(example({"a": [1, -1]})) == WRITTEN_BY_TENSORFLOW
    assert rows(file_of(pack(WRITTEN_BY_TENSORFLOW * 2))) == [{"a": [1, -1]}] * 2


@pytest.mark.parametrize("count", [5, 200])
def test_random_records_in_any_key_order_packed_or_not(file_of, count):
    records = list(random_records(count))
    assert rows(file_of(framed(*(example(record, row % 3) for row, record in enumerate(records))))) == records


def test_shards_are_shuffled_whole(file_of, tmp_path):
    for shard, pack in enumerate([bytes, gzip.compress, bytes, zlib.compress]):
        file_of(pack(framed(*(example({"n": [10 * shard + row]}) for row in range(10)))), f"part-{shard}")
    file_of(b"", "part-1-empty")
    data = jf.io.read_tfrecord(tmp_path / "part-*")
    assert data.shuffle().to_arrays()["n"].tolist() == jf.Dataset.range(40).shuffle().to_arrays().tolist()


def test_a_length_that_looks_like_gzip(file_of):
    assert list(jf.io.read_tfrecord(file_of(framed(bytes(0x8B1F))), raw=True)) == [bytes(0x8B1F)]


def test_declared_features(file_of):
    path = file_of(
        framed(
            example({"m": [1, 2, 3, 4], "t": ["é".encode()], "f": [1.0], "n": [300]}), example({"m": [5] * 4})
        )
    )
    features = {"m": Spec((2, 2), "int32"), "t": Spec((), str), "f": Spec((), "float32"), "n": Spec((), int)}
    np.testing.assert_equal(
        rows(path, features, defaults={"t": "none", "n": -1}),
        [
            {"m": [[1, 2], [3, 4]], "t": "é", "f": 1, "n": 300},
            {"m": [[5, 5], [5, 5]], "t": "none", "f": np.nan, "n": -1},
        ],
    )
    assert rows(path, ["n"]) == [{"n": [300]}, {"n": []}]
    for spec, message in [
        (Spec((), int), "record 1.*defaults"),
        (Spec((None,), "uint8"), "300"),
        (Spec((), float), "holds int64"),
    ]:
        with pytest.raises(jf.FormatError, match=message):
            rows(path, {"n": spec})
    with pytest.raises(jf.ArgumentError, match="'f', 'm'"):
        rows(path, ["missing"])


def test_every_changed_or_missing_byte_is_noticed(file_of):
    for at in range(len(WRITTEN_BY_TENSORFLOW)):
        changed = bytearray(WRITTEN_BY_TENSORFLOW)
        changed[at] ^= 1
        for tail in (changed, WRITTEN_BY_TENSORFLOW[: max(at, 1)]):
            with pytest.raises(jf.FormatError, match="record 1"):
                jf.io.read_tfrecord(file_of(WRITTEN_BY_TENSORFLOW + tail))


def test_a_damaged_record_can_be_skipped(file_of):
    content = bytearray(framed(*(example({"n": [row]}) for row in range(3))))
    content[len(content) // 2] ^= 1
    data = jf.io.read_tfrecord(file_of(content), {"n": Spec((), int)}).ignore_errors()
    assert [row["n"] for row in data.as_numpy_iterator()] == [0, 2]


def test_a_file_that_changes_is_refused(file_of):
    data = jf.io.read_tfrecord(file_of(WRITTEN_BY_TENSORFLOW))
    file_of(b"")
    with pytest.raises(jf.FormatError, match="changed"):
        list(data)


def test_fuzzed_messages_read_alike_one_by_one_and_together(file_of, mutations, monkeypatch):
    def outcome(path, few):
        monkeypatch.setattr(example_wire, "_FEW", few)
        try:
            return repr(next(jf.io.read_tfrecord(path).as_numpy_iterator()))
        except jf.FormatError:
            return "refused"

    record = {"a": [1, -1, 300], "b": [0.5, 2.0], "c": [b"xy", b""]}
    outcomes = set()
    for packed in (True, False):
        for payload in mutations(
            example(record, packed), 150, b"\x00\x01\x02\x08\x0a\x0d\x12\x1a\x7f\x80\xff"
        ):
            path = file_of(framed(payload))
            outcomes.add(found := outcome(path, 1))
            assert found == outcome(path, 1000)
    assert len(outcomes) > 10


def test_fuzzed_files_raise_only_jaxflow_errors(file_of, mutations):
    for pack in (bytes, gzip.compress, zlib.compress):
        for content in mutations(pack(WRITTEN_BY_TENSORFLOW * 2), 100):
            try:
                assert len(jf.io.read_tfrecord(file_of(content))) <= 2
            except jf.FormatError as error:
                assert "data" in str(error)
    with pytest.raises(jf.FormatError, match="cut short"):
        jf.io.read_tfrecord(file_of(framed(struct.pack("<Q", 2**63))[12:]))


@pytest.mark.parametrize(
    "name, count, size, figures",
    [
        (
            "penguin-00000-of-00001.gz",
            234,
            31824,
            {"body_mass_g": (234, 98.94444434), "culmen_depth_mm": (234, 109.1190477), "species": (234, 224)},
        ),
        (
            "taxi-00000-of-00012.gz",
            424,
            213472,
            {
                "company": (293, 7488),
                "dropoff_census_tract": (306, 5.211607179e12),
                "dropoff_longitude": (411, -36027.20605),
            },
        ),
        ("mnist.tfrecord", 10, 31870, {"image_class": (10, 46), "image_floats": (7840, -2843.698039)}),
        ("not_examples.tfrecord", 2, 125, {}),
    ],
)
def test_samples(samples, name, count, size, figures):
    path = samples / "tfrecord" / name
    payloads = list(jf.io.read_tfrecord(path, raw=True))
    assert (len(payloads), sum(map(len, payloads))) == (count, size)
    if not figures:
        with pytest.raises(jf.FormatError, match="raw=True"):
            rows(path)
    for feature, (values, total) in figures.items():
        found = [value for row in rows(path, [feature]) for value in np.ravel(row[feature])]
        assert len(found) == values
        assert sum(len(v) if isinstance(v, bytes) else v for v in found) == pytest.approx(total, rel=1e-5)


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_against_tensorflow(tmp_path, compression):
    tf = pytest.importorskip("tensorflow")
    records = list(random_records(300))
    with tf.io.TFRecordWriter(str(tmp_path / "data"), compression) as writer:
        for record in records:
            message = tf.train.Example()
            message.features.feature["ints"].int64_list.value.extend(record["ints"])
            message.features.feature["floats"].float_list.value.extend(record["floats"])
            message.features.feature["bytes"].bytes_list.value.extend(record["bytes"])
            writer.write(message.SerializeToString())
    assert rows(tmp_path / "data") == records


@pytest.mark.parametrize("window_bits", range(9, 16))
@pytest.mark.parametrize("level", [0, 9])
def test_zlib_of_any_window(file_of, window_bits, level):
    path = file_of(zlib.compress(framed(example({"a": [1]}), example({"a": [2]})), level, window_bits))
    assert rows(path) == [{"a": 1}, {"a": 2}]
