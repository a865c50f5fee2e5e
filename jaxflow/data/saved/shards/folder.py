"""The files of a saved dataset, and the order in which they come and go.

A plan is written first. Each shard gets a name of its own, and counts once a marker names it. The manifest comes
last, and only then is anything removed: so a dataset that is being replaced stays whole until the new one is.
"""

import collections
import contextlib
import logging
import re
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace

import jax

from jaxflow.core.aliases import Json
from jaxflow.core.errors import Error, FileError, FormatError, MissingFileError, StateError, WorkError
from jaxflow.core.files import file_errors
from jaxflow.core.locks import locked
from jaxflow.core.paths import Location, in_parallel
from jaxflow.data.saved.shards.fields import Shape
from jaxflow.data.saved.shards.manifest import (
    MANIFEST,
    SHARD_NAME,
    Manifest,
    NewerFormatError,
    Shard,
    checked_json,
    write_json,
)

_log = logging.getLogger("jaxflow")

_PLAN = "_jaxflow_plan.json"
_MARKER = re.compile(r"_jaxflow_(?P<plan>[0-9a-f]{16})-(?P<unit>[0-9]{7,})-(?P<number>[0-9]{5,})\.json")
_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")


def new_id() -> str:
    return uuid.uuid4().hex[:16]


@dataclass(frozen=True)
class Plan:
    code: str  # a digest of the pipeline, but for the files that it names
    files: dict[str, str]  # a digest of the stamp of each of those
    signature: Json
    edges: list[int]  # where each unit of work starts, and the last one ends
    id: str = field(default_factory=new_id)  # stays when a killed save is carried on
    attempt: str = field(default_factory=new_id)  # does not
    failure: str | None = None  # why the attempt was given up


@dataclass(frozen=True)
class Marker:
    """A finished shard of a unit. The last has no `state` to carry on from, and no `shard` if no rows were left."""

    unit: int
    number: int
    shard: Shard | None
    shapes: list[Shape | None]
    state: Json


Markers = dict[int, list[Marker]]  # for each unit that has any, those from its first on


class Folder:
    def __init__(self, location: Location) -> None:
        self.location = location

    def __str__(self) -> str:
        return str(self.location)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Make the folder and, on a disk, wait until no other save is at work in it."""
        self.location.make_folder()
        with contextlib.ExitStack() as stack:
            if (path := self.location.local) is not None:
                with file_errors(path):
                    try:
                        stack.enter_context(locked(path))
                    except BlockingIOError:
                        _log.warning("Waiting for another save() in %s to end.", self)
                        stack.enter_context(locked(path, wait=True))
            yield

    def has_manifest(self) -> bool:
        return (self.location / MANIFEST).exists()

    def manifest(self) -> Manifest:
        try:
            with checked_json(self.location / MANIFEST) as body:
                return Manifest.from_json(body)
        except MissingFileError:
            if (self.location / _PLAN).exists():
                cause = "its save() has not finished. Run that again, and it will carry on"
            elif self.location.exists():
                cause = f"it has no {MANIFEST}, so it is not a folder that save() wrote"
            else:
                cause = "it does not exist"
            raise MissingFileError(f"Cannot load {self}: {cause}.") from None

    def plan(self) -> Plan | None:
        """That of an unfinished save, unless it is damaged."""
        with _unless_lost(), checked_json(self.location / _PLAN) as body:
            plan = Plan(**body["plan"])
            if isinstance(plan.files, dict) and re.fullmatch("[0-9a-f]{16}", plan.id):
                return plan
        return None

    def begin(self, plan: Plan) -> None:
        write_json(self.location / _PLAN, {"plan": asdict(plan)})

    def shard_place(self, unit: int, number: int) -> Location:
        return self.location / f"part-{unit:07}-{number:05}-{new_id()}.arrow"

    def mark(self, plan: Plan, marker: Marker) -> None:
        name = f"_jaxflow_{plan.id}-{marker.unit:07}-{marker.number:05}.json"
        write_json(self.location / name, {"marker": asdict(marker)})

    def markers(self, plan: Plan, known: Markers | None = None) -> Markers:
        """What is finished. A shard that is lost or cut is not, and nor are the later ones of its unit."""
        listed = {child.name: child for child in self.location.children()}
        markers = collections.defaultdict(list, {unit: list(own) for unit, own in (known or {}).items()})
        matches = [match for match in map(_MARKER.fullmatch, listed) if match and match["plan"] == plan.id]
        new = [
            match[0] for match in matches if int(match["number"]) >= len(markers.get(int(match["unit"]), ()))
        ]

        def read(name: str) -> Marker | None:
            with _unless_lost(), checked_json(listed[name]) as body:
                entry = body["marker"]
                shard = entry["shard"] and Shard.from_json(entry["shard"])
                if not shard or listed.get(shard.name, self.location / shard.name).file().size == shard.bytes:
                    return Marker(**entry | {"shard": shard})
            return None

        for marker in filter(None, in_parallel(read, new, 1 if self.location.local else 32)):
            if marker.number == len(markers.get(marker.unit, ())):
                markers[marker.unit].append(marker)
        return dict(markers)

    def require_current(self, plan: Plan) -> None:
        """A bucket has no locks, so of two saves in one folder the earlier gives way."""
        if (found := self.plan()) != plan:
            if found is not None and found.attempt == plan.attempt:
                raise WorkError(f"save() to {self} failed in {found.failure}")
            raise StateError(
                f"Another save() has taken over {self}, or removed its plan, so this one has stopped."
            )

    def has_finished(self, plan: Plan) -> bool:
        """For a process that waits for another to write the manifest."""
        found = self.plan()
        if found is None and self.has_manifest() and self.manifest().id == plan.id:
            return True
        if found != plan:
            self.require_current(plan)
        return False

    @contextlib.contextmanager
    def stopping_others(self, plan: Plan) -> Iterator[None]:
        """An error in here is noted in the plan, where other workers and processes see it."""
        try:
            yield
        except BaseException as error:
            with contextlib.suppress(Error):
                if self.plan() == plan:
                    failure = f"process {jax.process_index()}: {type(error).__name__}: {error}"
                    self.begin(replace(plan, failure=failure))
            raise

    def commit(self, plan: Plan, manifest: Manifest) -> None:
        names = {child.name for child in self.location.children()}
        self.require_current(plan)
        if lost := next((shard.name for shard in manifest.shards if shard.name not in names), None):
            raise FileError(f"{self.location / lost} was removed while save() ran. Run it again to carry on.")
        write_json(self.location / MANIFEST, manifest.to_json())
        self.tidy(manifest)

    def tidy(self, manifest: Manifest | None) -> None:
        """Remove every file with a name of save()'s own making, but the manifest and what it lists."""
        kept = {shard.name for shard in manifest.shards} if manifest else set()
        ours = [each for each in self.location.children() if _is_ours(each.name) and each.name not in kept]
        list(in_parallel(lambda each: each.remove(), ours, 1 if self.location.local else 32))
        (self.location / _PLAN).remove()


def _is_ours(name: str) -> bool:
    if partial := _PARTIAL.fullmatch(name):
        return partial[1] in (MANIFEST, _PLAN) or _is_ours(partial[1])
    return bool(SHARD_NAME.fullmatch(name) or _MARKER.fullmatch(name))


@contextlib.contextmanager
def _unless_lost() -> Iterator[None]:
    """Around reading a record of unfinished work. If it is missing or damaged, the work is done again."""
    try:
        yield
    except (MissingFileError, FormatError) as error:
        if isinstance(error, NewerFormatError):
            raise
