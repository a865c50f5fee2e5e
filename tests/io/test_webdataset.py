import gzip
import io
import tarfile

import pytest

import jaxflow as jf
from jaxflow.core.paths import fetching
from jaxflow.io import shards

LONG = "földer.v1/" + "d" * 90
SAMPLES = [{"__key__": f"{LONG}/{n:030}", "cls": b"%d" % n, "seg.png": bytes(n * 256)} for n in range(9)]


def archive(members, kind=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=kind) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.type, info.size = (content, 0) if name.startswith("odd") else (tarfile.REGTYPE, len(content))
            tar.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def members_of(samples):
    return [(f"{each['__key__']}.{name}", each[name]) for each in samples for name in ("cls", "seg.png")]


def rows_of(dataset):
    return [row for row in dataset.as_numpy_iterator()]  # noqa: C416


@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("piece", [700, 1 << 20])
def test_samples_of_every_kind_of_tar(file_of, tmp_path, monkeypatch, kind, piece):
    monkeypatch.setattr(fetching, "_FIRST_PIECES", ())
    monkeypatch.setattr(fetching, "_PIECE_BYTES", piece)
    members = members_of(SAMPLES)
    extras = [("odd.d", tarfile.DIRTYPE), ("README", b"?"), ("a/._1.cls", b"?"), ("__meta__/a.json", b"?")]
    file_of(archive(members[:1] + extras + members[1:6], kind), "a-08.tar")
    file_of(archive([], kind), "a-09.tar")
    file_of(gzip.compress(archive(members[6:12], kind) + archive(members[12:], kind)), "a-10.tar")
    data = jf.io.read_webdataset(tmp_path / "a-{08..10}.tar")
    assert rows_of(data) == SAMPLES and rows_of(data[::-1]) == SAMPLES[::-1]
    assert jf.io.read_webdataset(tmp_path / "*.tar", columns=["cls"])[4].keys() == {"__key__", "cls"}


def test_files_that_some_samples_lack(file_of, monkeypatch):
    path = file_of(archive([("1.JPG", b"a"), ("2.txt", b"b")]))
    expected = [{"__key__": "1", "jpg": b"a", "txt": b""}, {"__key__": "2", "jpg": b"", "txt": b"b"}]
    assert rows_of(jf.io.read_webdataset(path)) == expected
    with pytest.raises(jf.ArgumentError, match=r"no \['png'\], only \['jpg', 'txt'\]"):
        jf.io.read_webdataset(path, columns=["png"])
    monkeypatch.setattr(shards, "_SAMPLED_BYTES", 1)
    with pytest.warns(jf.io.DataWarning, match=r"sample 2 has \['txt'\]"):
        rows_of(jf.io.read_webdataset(path))


@pytest.mark.parametrize(
    "member, cause", [(("odd.a", tarfile.LNKTYPE), "is a link"), (("1.a", b""), "twice")]
)
def test_odd_members_are_named(file_of, member, cause):
    with pytest.raises(jf.FormatError, match=rf"data, sample \d: .*{cause}"):
        rows_of(jf.io.read_webdataset(file_of(archive([("1.a", b""), member]))))


def test_a_cut_anywhere_is_an_error(file_of):
    whole = archive(members_of(SAMPLES[1:4]))
    with tarfile.open(fileobj=io.BytesIO(whole)) as tar:
        end = tar.getmembers()[-1].offset_data + 1024
    for size in range(256, end + 1, 256):
        data = jf.io.read_webdataset([file_of(whole, "whole"), file_of(whole[:size], "short")])
        with pytest.raises(jf.FormatError, match="short is cut"):
            rows_of(data.ignore_errors())


def test_damaged_headers_are_noticed(file_of):
    whole = archive([("1.a", b"x"), ("2.a", b"y")], tarfile.GNU_FORMAT)
    for content in (whole.replace(b"2.a", b"3.a"), b"text " * 999):
        with pytest.raises(jf.FormatError, match="no sound header at byte"):
            rows_of(jf.io.read_webdataset(file_of(content)))
