"""Upload an export to the Hugging Face Hub, in one commit."""

from collections.abc import Callable, Collection, Mapping
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from draftline.errors import InputError, RunError
from draftline.system.progress import log

CARD = "README.md"
_OUR_TAG = "draftline"  # which every model card of ours has
_RETRY = "The export is written, and the same command tries the upload again."


def check_repository_name(name: str) -> None:
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise InputError(f"--push cannot be {name!r}. Give a Hugging Face name: OWNER/NAME.") from error


def upload(name: str, files: Mapping[str, Path | bytes], card: Callable[[str], str], public: bool) -> str:
    """Upload `files` and the model card, which is made from the repository's whole name. Return its address."""
    api = HfApi()
    try:
        repository = _create_or_check(api, name, [*files, CARD], public)
        contents = {**files, CARD: card(repository).encode()}
        additions = [CommitOperationAdd(path, content) for path, content in contents.items()]
        api.create_commit(repository, additions, commit_message="Upload a drafter with draftline")
    except InputError:
        raise
    except Exception as error:  # each release of the client raises the errors of another HTTP library
        if _status(error) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise InputError(
                f"Hugging Face does not let you write to {name}. Check its owner, and `hf auth login` with a token "
                f"that may write. {_RETRY}"
            ) from error
        reason = " ".join(str(error).split())
        raise RunError(f"Could not upload to {name} ({type(error).__name__}: {reason}). {_RETRY}") from error
    return f"{api.endpoint}/{repository}"


def _status(error: Exception) -> int | None:
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code
    return None


def _create_or_check(api: HfApi, name: str, paths: Collection[str], public: bool) -> str:
    """Create the repository, or check that the one that exists may take `paths`. Return its name with its owner."""
    try:
        return api.create_repo(name, private=not public).repo_id
    except HfHubHTTPError as error:
        # A token may be allowed to write to a repository, and not to create any.
        if _status(error) not in (HTTPStatus.CONFLICT, HTTPStatus.FORBIDDEN):
            raise
    if "/" not in name:
        name = api.get_full_repo_name(name)
    existing = api.model_info(name)
    if not existing.private and not public:
        raise InputError(f"{name} exists, and is public. Add --public, or give --push another name.")
    replaced = sorted({file.rfilename for file in existing.siblings or ()} & set(paths))
    if replaced and _OUR_TAG not in (existing.tags or ()):
        raise InputError(
            f"{name} exists, and has a {replaced[0]} that draftline did not upload. Give --push another name."
        )
    if existing.private and public:
        log.warning(f"{name} exists, and stays private. Its settings on Hugging Face can make it public.")
    return name
