"""One request for a range of an object.

fsspec drops a reply's headers, so it takes a second request to learn whether the object has changed. s3fs can
give them, and its requests cost the most CPU.
"""

from typing import Any, TypeAlias

from jaxflow.core.extras import import_extra

FileSystem: TypeAlias = Any  # one of fsspec's


def fetch_range(system: FileSystem, path: str, start: int, stop: int) -> tuple[bytes, str]:
    """The bytes, and the version of the object that they came from, or "" if that is not told."""
    kind = type(system)
    if (kind.__module__, kind.__name__) != ("s3fs.core", "S3FileSystem") or "?versionId=" in path:
        return system.cat_file(path, start=start, end=stop), ""
    return import_extra("fsspec.asyn", "urls").sync(system.loop, _from_s3, system, path, start, stop)


async def _from_s3(system: FileSystem, path: str, start: int, stop: int) -> tuple[bytes, str]:
    bucket, key, _ = system.split_path(path)
    # In fsspec, a leading underscore marks the coroutine behind a public method, here `call_s3`.
    reply = await system._call_s3(
        "get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}", **system.req_kw
    )
    try:
        return await reply["Body"].read(), reply.get("ETag", "").strip('"')
    finally:
        reply["Body"].close()
