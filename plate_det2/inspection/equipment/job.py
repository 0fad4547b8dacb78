"""The job file: the details on the cover of an equipment report, and its asset manifest."""

from pathlib import Path

from pydantic import ConfigDict

from plate_det2.utils.image_table import ImageTable
from plate_det2.utils.parsing import StrictModel, read_toml


class Job(StrictModel):
    """The keys of job.toml. All are optional, and all but `manifest` are free text.

    Attributes:
        manifest: A CSV file with the columns `image` and `asset`.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    client: str = ""
    site: str = ""
    inspector: str = ""
    weather: str = ""
    load: str = ""
    notes: str = ""
    manifest: Path | None = None

    def read_assets(self) -> ImageTable | None:
        """Read the asset name of each image from `manifest`, if there is one."""
        return ImageTable(self.manifest, "asset") if self.manifest else None


def load_job(path: Path) -> Job:
    """Read a job file. A relative `manifest` is resolved against the directory of `path`."""
    job = read_toml(path, Job)
    return job.model_copy(update={"manifest": job.manifest and path.parent / job.manifest})
