"""Find a model's files, given a folder or a Hugging Face name."""

from pathlib import Path
from typing import Any

from draftline.errors import InputError

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py")
_UNWANTED_FILES = ("*/*", "consolidated*")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")

MERGE_ADAPTER = (
    "Merge the adapter into its base model (PEFT's merge_and_unload), save that to a new folder, and give that folder."
)


def locate(name: str, what: str, *, weights: bool) -> Path:
    """The folder that holds the model `name`, downloaded if need be. `what` names its role in messages.

    Safetensors files are fetched only if `weights` is true, and pickled weights never.
    """
    folder = Path(name).expanduser()
    if not folder.exists():
        if name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise InputError(f"The {what} folder {name} does not exist. Check the path.")
        try:
            folder = _download(name, weights)
        except Exception as error:  # each release of the client raises the errors of another HTTP library
            raise InputError(
                f"The {what} {name} is not a folder, and could not be fetched from Hugging Face "
                f"({type(error).__name__}). Check the name and the network; a gated model needs `hf auth login`."
            ) from error
    if (folder / "config.json").is_file():
        return folder
    if adapter := find_adapter(folder):
        raise InputError(f"The {what} {name} is a LoRA adapter ({adapter.name}), not a whole model. {MERGE_ADAPTER}")
    raise InputError(f"The {what} {name} has no config.json. Give the folder that holds it and the weights.")


def find_adapter(folder: Path) -> Path | None:
    """A file that shows `folder` to hold a PEFT adapter. Any one will do, since a download may lack the others."""
    for name in _ADAPTER_FILES:
        if (folder / name).exists():
            return folder / name
    return None


def _download(name: str, weights: bool) -> Path:
    """Fetch a repository's top-level files into the Hugging Face cache, and return their folder."""
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedBar(tqdm):
        """A progress bar that stays hidden while the files are only being found in the cache."""

        def __init__(self, *arguments: Any, **settings: Any) -> None:
            settings["delay"] = 2
            super().__init__(*arguments, **settings)

    try:
        config = Path(hf_hub_download(name, "config.json", tqdm_class=DelayedBar))
    except RemoteEntryNotFoundError:
        # An adapter's repository has this file instead, which is enough to recognise it.
        return Path(hf_hub_download(name, "adapter_config.json", tqdm_class=DelayedBar)).parent

    wanted = list(_SMALL_FILES)
    if weights:
        wanted.append("*.safetensors")
    # A mirror may list a newer commit than the one whose files it has. The folder of config.json names the latter.
    commit = config.parent.name
    folder = snapshot_download(
        name, revision=commit, allow_patterns=wanted, ignore_patterns=list(_UNWANTED_FILES), tqdm_class=DelayedBar
    )
    return Path(folder)


def repeatable_name(name: str) -> str:
    """`name` as it can be given again from any working folder."""
    folder = Path(name).expanduser()
    if folder.exists():
        return str(folder.absolute())
    return name
