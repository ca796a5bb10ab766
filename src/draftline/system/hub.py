"""Find a model's files, given a folder or a Hugging Face name."""

from pathlib import Path
from typing import Any

from draftline.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

# mask_embedding.pt is fetched so that a drafter that has one can be refused. It is never unpickled.
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "mask_embedding.pt")
_UNWANTED_FILES = ("*/*", "consolidated*")
_ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin")
_MODEL_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")

MERGE_ADAPTER = (
    "Merge the adapter into its base model (PEFT's merge_and_unload), save that to a new folder, and give that folder."
)


def locate(name: str, what: str, *, weights: bool) -> Path:
    """The folder that holds the model `name`, downloaded if need be. `what` names its role in messages.

    Safetensors files are fetched only if `weights` is true, and pickled weights never.
    """
    folder = _find_folder(name, what, _wanted_files("*.safetensors", weights))
    _check_is_model(folder, name, what)
    return folder


def _check_is_model(folder: Path, name: str, what: str) -> None:
    if (folder / "config.json").is_file():
        return
    if adapter := find_adapter(folder):
        raise InputError(f"The {what} {name} is a LoRA adapter ({adapter.name}), not a whole model. {MERGE_ADAPTER}")
    raise InputError(f"The {what} {name} has no config.json. Give the folder that holds it and the weights.")


def locate_adapter(name: str, *, weights: bool) -> Path:
    """The folder that holds the PEFT adapter `name`, downloaded if need be."""
    folder = _find_folder(name, "adapter", _wanted_files(ADAPTER_WEIGHTS, weights))
    if not (folder / ADAPTER_CONFIG).is_file():
        raise InputError(f"The adapter {name} has no {ADAPTER_CONFIG}. Give the folder that PEFT saved it to.")
    return folder


def locate_target(name: str) -> Path | None:
    """The folder that holds the target `name`, with no need of its weights. None if it is only an adapter."""
    folder = _find_folder(name, "target", _SMALL_FILES)
    if find_adapter(folder) is None:
        _check_is_model(folder, name, "target")
        return folder
    if not (folder / "config.json").is_file():
        return None
    # Some trainers save the base's config.json with an adapter. Only the weight files tell that from a whole model.
    if not _has_model_weights(folder):
        folder = locate(name, "target", weights=True)
    if _has_model_weights(folder):
        return folder
    return None


def _has_model_weights(folder: Path) -> bool:
    return any(path for pattern in _MODEL_WEIGHTS for path in folder.glob(pattern))


def _wanted_files(weight_pattern: str, weights: bool) -> tuple[str, ...]:
    if weights:
        return (*_SMALL_FILES, weight_pattern)
    return _SMALL_FILES


def _find_folder(name: str, what: str, wanted: tuple[str, ...]) -> Path:
    """`name` if it is a path, or else the folder to which the `wanted` files of that repository were fetched."""
    folder = Path(name).expanduser()
    if folder.exists():
        return folder
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"The {what} folder {name} does not exist. Check the path.")
    try:
        return _download(name, wanted)
    except Exception as error:  # each release of the client raises the errors of another HTTP library
        raise InputError(
            f"The {what} {name} is not a folder, and could not be fetched from Hugging Face "
            f"({type(error).__name__}). Check the name and the network; a gated model needs `hf auth login`."
        ) from error


def find_adapter(folder: Path) -> Path | None:
    """A file that shows `folder` to hold a PEFT adapter. Any one will do, since a download may lack the others."""
    for name in _ADAPTER_FILES:
        if (folder / name).exists():
            return folder / name
    return None


def _download(name: str, wanted: tuple[str, ...]) -> Path:
    """Fetch a repository's top-level files into the Hugging Face cache, and return their folder."""
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedBar(tqdm):
        """A progress bar that stays hidden while the files are only being found in the cache."""

        def __init__(self, *arguments: Any, **settings: Any) -> None:
            settings["delay"] = 2
            super().__init__(*arguments, **settings)

    try:
        config = Path(hf_hub_download(name, "config.json", tqdm_class=DelayedBar))
    except EntryNotFoundError:  # an adapter's repository, on the hub or in the cache
        config = Path(hf_hub_download(name, ADAPTER_CONFIG, tqdm_class=DelayedBar))

    # A mirror may list a newer commit than the one whose files it has. The config's folder names the latter.
    commit = config.parent.name
    folder = snapshot_download(
        name, revision=commit, allow_patterns=list(wanted), ignore_patterns=list(_UNWANTED_FILES), tqdm_class=DelayedBar
    )
    return Path(folder)


def repeatable_name(name: str) -> str:
    """`name` as it can be given again from any working folder."""
    folder = Path(name).expanduser()
    if folder.exists():
        return str(folder.absolute())
    return name
