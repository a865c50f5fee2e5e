import pickle
import random

import pytest

import jaxflow as jf
from jaxflow.core.errors import FatalRecordError
from jaxflow.core.paths import expand, fetching, find_files, locate, pieces_of, remote, retrying

DATA = random.Random(0).randbytes(5000)


@pytest.fixture(params=["local", "memory", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path):
    """An empty folder's name, and its storage options."""
    if request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        return bucket / "top", bucket.options
    return str(tmp_path) if request.param == "local" else f"memory:/{tmp_path}", None


@pytest.fixture(autouse=True)
def small_requests(monkeypatch):
    monkeypatch.setattr(retrying, "_PAUSES", (0, 0, 0))
    monkeypatch.setattr(remote, "_REQUEST_BYTES", 2000)
    monkeypatch.setattr(fetching, "_PIECE_BYTES", 1500)


def written(location, data=DATA):
    location.parent.make_folder()
    with location.write() as file:
        file.write(data)
    return location


def test_ranges_are_slices(place):
    file = pickle.loads(pickle.dumps(written(locate(*place) / "a").file()))
    ranges = [(4000, 6000), (0, 10), (5, 4100), (7, 7), (0, 10), (7000, 8000)]
    assert file.read_ranges(ranges) == [DATA[start:stop] for start, stop in ranges]
    assert [b"".join(pieces) for pieces in pieces_of([file, file], 100)] == [DATA[100:], DATA]
    with file.open() as opened:
        opened.seek(-9, 2)
        assert opened.read() == DATA[-9:]


def test_folders_are_listed_afresh(place):
    top = locate(*place)
    assert top.children() == [] and top.files() == {}
    for name in ("b", "a/c", ".hidden"):
        written(top / name, b"1")
    assert [child.name for child in top.children()] == [".hidden", "a", "b"]
    assert (top / "a").is_folder() and not (top / "b").is_folder()
    (top / "b").remove()
    (top / "b").remove()
    assert list(top.files()) == [".hidden", "a/c"] and not (top / "b").exists()


def test_a_failed_write_leaves_the_old_file(place):
    location = written(locate(*place) / "a")
    with pytest.raises(KeyError), location.write() as file:
        file.write(b"half")
        raise KeyError
    assert location.read_bytes() == DATA and list(location.parent.files()) == ["a"]


def test_globs_and_braces(place):
    top, options = place
    for name in ("a-10", "a-09", "a-08", ".a-07", "deep/a-01"):
        written(locate(*place) / name, b"1")

    def names(pattern):
        return [str(each).removeprefix(f"{top}/") for each in find_files(f"{top}/{pattern}", options)]

    assert names("*-*") == names("a-{08..10}") == ["a-08", "a-09", "a-10"]
    assert names("a-{10,08}") == ["a-10", "a-08"]
    assert names("**/a-0*") == ["a-08", "a-09", "deep/a-01"]
    with pytest.raises(FileNotFoundError, match="a-11"):
        names("a-{08..11}")
    with pytest.raises(jf.FileError, match="deep"):
        names("deep")


@pytest.mark.parametrize("now", [DATA[:100], DATA + b"1", None])
def test_a_changed_file_is_named_and_may_not_be_skipped(place, now):
    location = written(locate(*place) / "shard")
    file = location.file()
    location.remove() if now is None else written(location, now)
    with pytest.raises(FatalRecordError, match=r"shard( changed|: )"):
        file.read(3000, 3100)


@pytest.mark.slow
def test_an_object_replaced_by_one_of_its_size_is_noticed(bucket):
    (file,) = find_files(bucket.put("shard", DATA), bucket.options)
    bucket.put("shard", DATA[::-1])
    with pytest.raises(FatalRecordError, match="shard changed"):
        file.read(0, 10)


@pytest.mark.slow
def test_a_range_of_an_s3_object_takes_one_request(bucket):
    (file,) = find_files(bucket.put("shard", DATA), bucket.options)
    bucket.requests.clear()
    assert file.read(5, 105) == DATA[5:105]
    assert [(method, size) for method, _, size in bucket.requests] == [("GET", 100)]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["503", "drop"])
def test_passing_faults_are_retried(bucket, fault, monkeypatch):
    options = bucket.options | {"config_kwargs": {"retries": {"total_max_attempts": 1}, "read_timeout": 2}}
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    (file,) = find_files(bucket.put("shard", DATA), options)
    bucket.faults += [fault] * 2
    assert file.read(0, 100) == DATA[:100] and not bucket.faults
    bucket.faults += [fault] * 4
    with pytest.raises(FatalRecordError, match="shard, after 4 tries"):
        file.read(0, 100)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["*.tar", "{000..069}.tar"])
def test_many_files_are_found_by_listing(bucket, pattern):
    bucket.system.pipe({bucket / f"data/{number:03}.tar": b"1" for number in range(70)})
    bucket.requests.clear()
    assert [file.size for file in find_files(bucket / f"data/{pattern}", bucket.options)] == [1] * 70
    assert len(bucket.requests) <= 3


@pytest.mark.slow
def test_simplecache_fetches_once_and_never_serves_a_stale_copy(bucket, tmp_path):
    options = {"s3": bucket.options, "simplecache": {"cache_storage": str(tmp_path)}}
    for data in (DATA, DATA[::-1]):
        url = "simplecache::" + bucket.put("shard", data)
        bucket.requests.clear()
        for start in (0, 100):
            assert find_files(url, options)[0].read(start, start + 9) == data[start : start + 9]
        assert bucket.fetched_bytes == len(data)


@pytest.mark.parametrize("url", ["nonesuch://a/b", "memory:/a/b"])
def test_a_url_that_cannot_work_is_refused(url):
    with pytest.raises(jf.ArgumentError, match="absolute path"):
        expand(url)
