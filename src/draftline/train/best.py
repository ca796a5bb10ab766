"""Keep the best drafter so far in drafter/, with its figures in validation.json."""

from draftline.drafter.model import Drafter
from draftline.formats import zlab
from draftline.run import exported, outputs
from draftline.run.exported import Export
from draftline.run.job import Job
from draftline.system.files import json_text, remove
from draftline.system.progress import log
from draftline.target.source import Source
from draftline.train.feature_scales import FeatureScales
from draftline.train.validation import Validation

VALIDATION_FORMAT_VERSION = 1


class BestDrafter:
    """Decides which of the drafter's states is exported. Only the main rank has one."""

    def __init__(self, job: Job, source: Source, drafter: Drafter, scales: FeatureScales) -> None:
        self._folder = job.folder
        self._source = source
        self._drafter = drafter
        self._scales = scales
        self.export = exported.read_export(self._folder)

    def offer(self, step: int, validation: Validation | None) -> None:
        """Export the drafter as it is now, after `step`, unless a better one is in drafter/."""
        candidate = Export(step, validation.acceptance_length if validation else None)
        is_present = self._folder.drafter_weights.exists()
        if is_present and validation is None and candidate == self.export:  # a finished run is being repeated
            return
        if not candidate.replaces(self.export):
            if is_present:
                return
            assert self.export
            log.warning(
                f"The best drafter so far ({self.export.describe()}) is no longer in {self._folder.drafter}. "
                f"Keep your copy of it: the one exported now ({candidate.describe()}) may be worse."
            )
        self._replace(candidate, validation)

    def restore(self) -> None:
        """Export the drafter again while it has the weights of the best step, whose figures still hold."""
        assert self.export
        self._stage()
        exported.install(self._folder)
        log.info(f"Restored the best drafter so far ({self.export.describe()}) from its checkpoint.")

    def _replace(self, export: Export, validation: Validation | None) -> None:
        folder = self._folder
        self._stage()
        # Whatever moment a kill comes at, these two describe the weights in drafter/ or are not there.
        outputs.discard(folder, folder.validation)
        outputs.discard(folder, folder.result)
        exported.install(folder)
        exported.record_export(folder, export)
        self.export = export
        if validation:
            details = validation.details(self._drafter.spec.num_drafts + 1, self._source.chat.template.decode)
            figures = {"format_version": VALIDATION_FORMAT_VERSION, "step": export.step, **details}
            outputs.write(folder, folder.validation, json_text(figures))

    def _stage(self) -> None:
        staging = exported.staging_folder(self._folder)
        remove(staging)
        with self._scales.folded():
            zlab.export(self._drafter, staging)
