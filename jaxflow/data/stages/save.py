"""`save`: what to do with what a folder already holds, and finishing it with a manifest."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxflow.core.device import inside_jit, is_traced
from jaxflow.core.errors import ArgumentError, ExistingFileError, FormatError, StateError, UsageError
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
from jaxflow.data.stages.save_units import UnitWriter, unfinished_units, unit_edges, unit_stage

_CHOICES = ("error", "keep", "replace")
_RESTORED_AS_THEY_WERE = ("dict", "OrderedDict", "tuple", "list", "None", "Masked", "Padded")


@dataclasses.dataclass(frozen=True)
class Saving:
    """One call of `save`."""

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
                return plan and (plan.attempt, unfinished_units(plan, finished))

            if (work := team.together(lead if team.is_leader else lambda: None)) is not None:
                plan = team.joined(work[0], self.stage)
                with self.folder.stopping_others(plan):
                    if not team.is_leader:
                        markers = self.folder.markers(plan)
                    writer = UnitWriter(self.stage, self.settings, self._fields(), self.folder, plan)
                    write_units(writer, team.share_of(work[1]), markers, self.executor)
                    if team.is_leader:
                        wait_until(lambda: self._has_every_unit(plan, markers))
                        self._commit(plan, markers)
                    else:
                        wait_until(lambda: self.folder.has_finished(plan))
            return self._loaded(self.folder.manifest())

    def _has_every_unit(self, plan: Plan, markers: Markers) -> bool:
        if unfinished_units(plan, markers):
            self.folder.require_current(plan)
            markers.update(self.folder.markers(plan, markers))
        return not unfinished_units(plan, markers)

    def _prepare(self) -> tuple[Plan | None, Markers]:
        """The plan to follow and what is finished of it, or no plan if the folder's dataset will do."""
        folder, earlier, manifest = self.folder, self.folder.plan(), self._existing()
        pipeline = self._digest()
        if manifest is not None:
            was_killed_tidying = earlier is not None and earlier.id == manifest.id
            if was_killed_tidying and self._is_same(manifest, pipeline):
                folder.tidy(manifest)
                return None, {}
            if self.if_exists == "error":
                raise ExistingFileError(
                    f"{folder} already holds a saved dataset.\n"
                    '    to use it if the pipeline is the same, pass if_exists="keep"; to write over it, "replace"'
                )
            if self.if_exists == "keep":
                if not self._is_same(manifest, pipeline):
                    raise self._differs("a dataset", manifest, pipeline)
                return None, {}
        markers = {} if earlier is None else folder.markers(earlier)
        if earlier is not None and markers:
            begun = (
                self._manifest(earlier, markers[min(markers)]) if self._is_alike(earlier, pipeline) else None
            )
            if begun and self._is_same(begun, pipeline, unit_stage(self.stage, earlier.edges, min(markers))):
                folder.begin(plan := dataclasses.replace(earlier, attempt=new_id(), failure=None))
                return plan, markers
            if self.if_exists != "replace":
                raise self._differs("the unfinished work", earlier, pipeline)
        self._fields()  # Whatever cannot be stored is refused before anything is written.
        plan = Plan(pipeline, signature(self.stage), unit_edges(self.stage))
        if manifest is not None or not folder.has_manifest():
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

    def _digest(self) -> str:
        return contents_digest(self.stage, Path(MANIFEST), self.version)

    def _is_alike(self, plan: Plan, pipeline: str) -> bool:
        return plan.pipeline == pipeline and plan.signature == signature(self.stage)

    def _is_same(self, manifest: Manifest, pipeline: str, stage: Stage | None = None) -> bool:
        """Whether these shards are what the pipeline gives now, or what a `stage` cut from it does."""
        return pipeline in manifest.pipelines and (
            self.version is not None
            or rows_agree(stage or self.stage, self._loaded(manifest), "save", self.folder)
        )

    def _differs(self, what: str, old: Manifest | Plan, pipeline: str) -> StateError:
        if pipeline in (old.pipelines if isinstance(old, Manifest) else [old.pipeline]):
            cause = "a few of its elements came out differently"
        elif self.version is None:
            cause = "its functions, what they name, its data or its version= has changed"
        else:
            cause = "its data or its version= has changed"
        with contextlib.suppress(TypeError, LookupError):
            cause = difference(old.signature, signature(self.stage)) or cause
        return StateError(
            f"{self.folder} holds {what} of another pipeline: {cause}. It was left as it is.\n"
            '    pass if_exists="replace" to write over it, or choose another folder.\n'
            "    With version=, a change to your functions counts only when you give another version"
        )

    @property
    def _is_guessed(self) -> bool:
        return self.stage.shapes.guessed or self.settings.eager

    def _fields(self) -> tuple[Field, ...]:
        return fields_of(self.stage.spec, self._is_guessed)

    def _manifest(self, plan: Plan, markers: Sequence[Marker]) -> Manifest:
        fields, filled = self._fields(), [each for each in markers if each.shard]
        specs = list(jax.tree.leaves(self.stage.spec))
        for number, spec in enumerate(specs):
            if filled and self._is_guessed:  # Now every row has been seen.
                shape = common_shape([each.shapes[number] or () for each in filled])
                specs[number] = (
                    RaggedSpec((None, *shape[1:]), spec.dtype)
                    if isinstance(spec, RaggedSpec)
                    else Spec(shape, spec.dtype)
                )
        shards, structure = [each.shard for each in filled if each.shard], structure_to(self.stage.spec)
        return Manifest(plan.id, [plan.pipeline], plan.signature, structure, fields, tuple(specs), shards)

    def _commit(self, plan: Plan, markers: Markers) -> None:
        manifest = self._manifest(plan, [each for unit in sorted(markers) for each in markers[unit]])
        check_length(manifest.rows, "What save() wrote")
        # A function that counts its calls has changed by the end, but is the same function.
        self.folder.commit(plan, dataclasses.replace(manifest, pipelines=[plan.pipeline, self._digest()]))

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
        raise ArgumentError(f'save()\'s if_exists must be "error", "keep" or "replace", not {if_exists!r}.')
    if not isinstance(version, str | int | None):
        raise ArgumentError(f"save()'s version must be a string or an integer, not {version!r}.")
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
    return Saving(stage, settings, folder, if_exists, version, checked_executor(executor, "save()")).run()
