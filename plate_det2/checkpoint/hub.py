"""Download files from the Hugging Face Hub and verify their checksums."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub import constants

from plate_det2.errors import InputError
from plate_det2.utils.file_io import atomic_write

# The hub client raises OverflowError if a timeout in milliseconds exceeds a C int.
MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000


def parse_hub_uri(uri: str) -> hub.HfUri | None:
    """Parse an `hf://` URI, timm's `hf-hub:` form or a Hub URL. Return None for anything else."""
    uri = re.sub("^hf-hub:", "hf://", uri)
    try:
        parsed_uri = hub.parse_hf_uri(uri, endpoint=constants.ENDPOINT)
    except ValueError as error:
        if "://" not in uri:
            return None
        raise InputError(f"Invalid Hugging Face URI: {error}") from error
    if parsed_uri.is_bucket:
        raise InputError(f"{uri} is a bucket. Expected a Hugging Face repository.")
    return parsed_uri


def download_file(uri: hub.HfUri, default_filename: str, pinned_sha256: str | None = None) -> Path:
    """Return the verified path of a file in the Hub cache, downloading the file if necessary.

    Args:
        uri: The repository, with an optional revision and file.
        default_filename: The file to download if `uri` names only a repository.
        pinned_sha256: Overrides the checksum that the Hub publishes.
    """
    filename = uri.path_in_repo or default_filename
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), MAX_TIMEOUT_SECONDS))

    # A pinned file cannot become stale, so a cache hit needs no request.
    location = hub.try_to_load_from_cache(uri.id, filename) if pinned_sha256 else None
    try:
        if not isinstance(location, str):
            location = hub.hf_hub_download(
                uri.id, filename, repo_type=uri.type, revision=uri.revision
            )
    except Exception as error:  # the hub's errors and its HTTP library's have no common base class
        cause = str(error).strip().splitlines()[0] if str(error) else type(error).__name__
        raise InputError(
            f"Cannot download {filename} of {uri.id} from Hugging Face: {cause} "
            "Without a network, copy the file to this machine and pass its path."
        ) from error

    path = Path(location)
    # The ETag of a Git LFS or Xet file is its SHA-256; that of a plain Git file is not.
    expected_sha256 = pinned_sha256 or _get_etag(uri, filename, path)
    if re.fullmatch("[0-9a-f]{64}", expected_sha256):
        with path.open("rb") as stream:
            actual_sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
        if actual_sha256 != expected_sha256:
            raise InputError(
                f"{path.resolve()} fails its checksum: expected SHA-256 {expected_sha256}, "
                f"got {actual_sha256}. Delete it to download it again."
            )
    return path


def download_sibling_file(uri: str, filename: str) -> Path | None:
    """Download a file from the directory of a Hub `uri`. Return None if that fails."""
    if (parsed_uri := parse_hub_uri(uri)) is None:
        return None
    path_in_repo = (PurePosixPath(parsed_uri.path_in_repo or "").parent / filename).as_posix()
    with suppress(Exception):  # absent or offline; the errors have no common base class
        return Path(
            hub.hf_hub_download(
                parsed_uri.id, path_in_repo, repo_type=parsed_uri.type, revision=parsed_uri.revision
            )
        )
    return None


def _get_etag(uri: hub.HfUri, filename: str, snapshot_path: Path) -> str:
    """Return the ETag of a cached file, or "" if neither the cache nor the Hub provides it."""
    if snapshot_path.is_symlink():
        # Follow one link only: `blobs/<ETag>` can itself link to a file named by its Xet hash.
        return snapshot_path.readlink().name

    # A cache without symlinks does not record ETags, so store them for offline use.
    commit_hash = snapshot_path.parents[len(PurePosixPath(filename).parts) - 1].name
    record_path = Path(
        constants.HF_ASSETS_CACHE, "plate_det2", uri.id, commit_hash, f"{filename}.etag"
    )
    if record_path.is_file():
        return record_path.read_text()
    url = hub.hf_hub_url(uri.id, filename, repo_type=uri.type, revision=commit_hash)
    try:
        etag = hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).etag or ""
    except Exception:  # offline; the errors have no common base class
        return ""
    # The cache can be read-only.
    with suppress(OSError), atomic_write(record_path) as temporary_path:
        temporary_path.write_text(etag)
    return etag
