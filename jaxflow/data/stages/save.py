"""`save`: what to do with what a folder already holds, and finishing it with a manifest."""

import contextlib
import dataclasses
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import jax

from jaxflow.core.device import inside_jit, is_traced
from jaxflow.core.errors import ArgumentError, ExistingFileError, FormatError, StateError, UsageError, shown
from jaxflow.core.fingerprint import digest
from jaxflow.core.pools import ExecutorChoice, checked_executor
from jaxflow.core.spec import RaggedSpec, Spec
from jaxflow.data.options import Settings
from jaxflow.data.protocol.extent import check_length
from jaxflow.data.protocol.stage import Stage
from jaxflow.data.readers.stacked import require_an_end
from jaxflow.data.saved.identity import contents_digest, difference, rows_agree, signature
from jaxflow.data.saved.shards.fields import Field, fields_of
from jaxflow.data.saved.shards.folder import Folder, Marker, Markers, Plan, new_id
from jaxflow.data.saved.shards.manifest import MANIFEST, Manifest, NewerFormatError
from jaxflow.data.saved.shards.writing import common_shape
from jaxflow.data.saved.structure import is_made_of, structure_to
from jaxflow.data.stages.load import loaded
from jaxflow.data.stages.save_sharing import Team, wait_until, write_units
from jaxflow.data.stages.save_units import Units
from jaxflow.data.stages.save_writing import Job
from jaxflow.data.stages.slice import Slice

_CHOICES = ("error", "keep", "replace")
_RESTORED_AS_THEY_WERE = ("dict", "OrderedDict", "tuple", "list", "None", "Masked", "Padded")
_MOST_NAMED_FILES = 256


class _Contents(NamedTuple):
    """What `cache` judges a pipeline by, with the files that it names set apart."""

    code: str
    files: dict[str, str]

    @property
    def digest(self) -> str:
        return digest(self.code, sorted(self.files.items()))

    def changed_files(self, other: "_Contents") -> set[str]:
        return {name for name, _ in self.files.items() ^ other.files.items()}


@dataclasses.dataclass(frozen=True)
class _Saving:
    stage: Stage
    settings: Settings
    folder: Folder
    if_exists: str
    version: str | int | None
    executor: ExecutorChoice

    def run(self) -> Stage:
        team, markers = Team(self.folder), {}
        with jax.core.eval_context(), contextlib.ExitStack() as held:

            def lead() -> tuple[str, list[int]] | None:
                held.enter_context(self.folder.held())
                plan, finished = self._prepare()
                markers.update(finished)
                return None if plan is None else (plan.attempt, self._unfinished(finished))

            if (work := team.together(lead if team.is_leader else lambda: None)) is not None:
                plan = team.joined(work[0], self.stage)
                with self.folder.stopping_others(plan):
                    markers = markers if team.is_leader else self.folder.markers(plan)
                    job = Job(self._units, self.settings, self._fields, self.folder, plan)
                    write_units(job, team.share_of(work[1]), markers, self.executor)
                    if team.is_leader:
                        wait_until(lambda: self._has_every_unit(plan, markers))
                        self._commit(plan, markers)
                    else:
                        wait_until(lambda: self.folder.has_finished(plan))
            return self._loaded(self.folder.manifest())

    # Beginning

    def _prepare(self) -> tuple[Plan | None, Markers]:
        """The plan to follow and what is finished of it, or no plan if the folder's dataset will do."""
        folder, earlier, manifest = self.folder, self.folder.plan(), self._existing()
        was_killed_tidying = earlier and manifest and earlier.id == manifest.id
        if manifest and self.if_exists == "error" and not was_killed_tidying:
            raise self._exists()
        now = self._contents()
        if manifest and (self.if_exists != "replace" or was_killed_tidying):
            if now.digest in manifest.pipelines and self._rows_agree(self.stage, manifest):
                if was_killed_tidying:
                    folder.tidy(manifest)
                return None, {}
            if self.if_exists == "error":
                raise self._exists()
            if self.if_exists == "keep":
                raise self._differs("a dataset", manifest.signature, now.digest in manifest.pipelines)
        if earlier and (markers := folder.markers(earlier)):
            if self._may_carry_on(earlier, markers, now):
                folder.begin(plan := dataclasses.replace(earlier, attempt=new_id(), failure=None))
                return plan, markers
            if self.if_exists != "replace":
                raise self._differs(
                    "the unfinished work", earlier.signature, now == (earlier.code, earlier.files)
                )
        _ = self._fields  # Whatever cannot be stored is refused before anything is written.
        plan = Plan(now.code, now.files, signature(self.stage), self._units.edges)
        if manifest or not folder.has_manifest():
            folder.tidy(manifest)
        folder.begin(plan)
        return plan, {}

    def _existing(self) -> Manifest | None:
        try:
            return self.folder.manifest() if self.folder.has_manifest() else None
        except FormatError as error:
            if self.if_exists != "replace" or isinstance(error, NewerFormatError):
                raise
            return None

    def _contents(self) -> _Contents:
        files: dict[str, str] = {}
        code = contents_digest(self.stage, Path(MANIFEST), self.version, files)
        contents = _Contents(code, files)
        return contents if len(files) <= _MOST_NAMED_FILES else _Contents(contents.digest, {})

    def _may_carry_on(self, plan: Plan, markers: Markers, now: _Contents) -> bool:
        if (plan.code, plan.signature) != (
            now.code,
            signature(self.stage),
        ) or plan.edges != self._units.edges:
            return False
        unit = max(markers, key=lambda each: (markers[each][0].shard is not None, -each))
        begun = self._manifest(plan, markers[unit])
        if not self._rows_agree(Slice(self._units.stage_of(unit), range(begun.rows)), begun):
            return False
        # A file that changed again while those rows were computed is one that the function writes, such as a log.
        changed = now.changed_files(_Contents(plan.code, plan.files))
        return not changed or changed <= now.changed_files(self._contents())

    def _rows_agree(self, stage: Stage, manifest: Manifest) -> bool:
        return self.version is not None or rows_agree(stage, self._loaded(manifest), "save", self.folder)

    def _exists(self) -> ExistingFileError:
        return ExistingFileError(
            f"{self.folder} already holds a saved dataset.\n"
            '    to use it if the pipeline is the same, pass if_exists="keep"; to write over it, "replace"'
        )

    def _differs(self, what: str, old_signature: dict[str, object], has_same_digest: bool) -> StateError:
        if has_same_digest:
            cause = "a few of its elements came out differently"
        elif self.version is None:
            cause = "its functions, what they name, its data or its version= has changed"
        else:
            cause = "its data or its version= has changed"
        with contextlib.suppress(TypeError, LookupError):
            cause = difference(old_signature, signature(self.stage)) or cause
        return StateError(
            f"{self.folder} holds {what} of another pipeline: {cause}. It was left as it is.\n"
            '    pass if_exists="replace" to write over it, or choose another folder.\n'
            "    With version=, a change to your functions counts only when you give another version"
        )

    # What is written

    @cached_property
    def _units(self) -> Units:
        return Units.of(self.stage)

    @property
    def _is_guessed(self) -> bool:
        return self.stage.shapes.guessed or self.settings.eager

    @cached_property
    def _fields(self) -> tuple[Field, ...]:
        return fields_of(self._units.stage.spec, self._is_guessed)

    def _unfinished(self, markers: Markers) -> list[int]:
        return [unit for unit in self._units.numbers if not markers.get(unit) or markers[unit][-1].state]

    def _has_every_unit(self, plan: Plan, markers: Markers) -> bool:
        if self._unfinished(markers):
            self.folder.require_current(plan)
            markers.update(self.folder.markers(plan, markers))
        return not self._unfinished(markers)

    def _manifest(self, plan: Plan, markers: Sequence[Marker]) -> Manifest:
        shards = [each.shard for each in markers if each.shard]
        specs = jax.tree.leaves(self._units.stage.spec)
        # Every row has now been seen, so guessed shapes give way to the real ones.
        for number, spec in enumerate(specs if shards and self._is_guessed else ()):
            shape = common_shape([each.shapes[number] or () for each in markers if each.shard])
            is_ragged = isinstance(spec, RaggedSpec)
            specs[number] = (
                RaggedSpec((None, *shape[1:]), spec.dtype) if is_ragged else Spec(shape, spec.dtype)
            )
        pipelines, structure = [_Contents(plan.code, plan.files).digest], structure_to(self.stage.spec)
        return Manifest(plan.id, pipelines, plan.signature, structure, self._fields, tuple(specs), shards)

    def _commit(self, plan: Plan, markers: Markers) -> None:
        manifest = self._manifest(plan, [each for unit in self._units.numbers for each in markers[unit]])
        check_length(manifest.rows, "What save() wrote")
        # A function that counts its calls has changed by the end, but is the same function.
        manifest.pipelines.append(self._contents().digest)
        self.folder.commit(plan, manifest)

    def _loaded(self, manifest: Manifest) -> Stage:
        is_plain = is_made_of(manifest.structure, _RESTORED_AS_THEY_WERE)
        return loaded(self.folder, manifest, None if is_plain else self.stage.spec)


def saved(
    stage: Stage,
    settings: Settings,
    folder: Folder,
    if_exists: str,
    version: str | int | None,
    freeze_randomness: bool,
    executor: ExecutorChoice,
) -> Stage:
    if if_exists not in _CHOICES:
        raise ArgumentError(
            f'save()\'s if_exists must be "error", "keep" or "replace", not {shown(if_exists)}.'
        )
    if not isinstance(version, str | int | None):
        raise ArgumentError(f"save()'s version must be a string or an integer, not {shown(version)}.")
    if inside_jit() or (not stage.traits.host_reason and is_traced(stage)):
        raise UsageError(
            "save() writes files, so it cannot be traced.\n    call it outside jit, vmap and grad"
        )
    require_an_end(stage, "save")
    if stage.randomness.random and not freeze_randomness:
        raise ArgumentError(
            "save() comes after a random stage, so every epoch would repeat the first one's draws.\n"
            "    save first, then shuffle or augment; or pass freeze_randomness=True"
        )
    return _Saving(stage, settings, folder, if_exists, version, checked_executor(executor, "save()")).run()
