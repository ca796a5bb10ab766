"""Find a model's files, given a folder or a Hugging Face name."""

from pathlib import Path
from typing import Any

from draftline.errors import InputError


def locate(name: str, what: str, *, weights: bool) -> Path:
    """The folder that holds `name`, downloaded if need be. Pickled weights are never fetched."""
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
    if not (folder / "config.json").is_file():
        raise InputError(f"The {what} {name} has no config.json. Give the folder that holds it and the weights.")
    return folder


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Stays hidden while the files are only being found in the cache."""

        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings | {"delay": 2})

    wanted = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", *(["*.safetensors"] * weights)]
    unwanted = ["*/*", "consolidated*"]
    # A mirror may list a newer commit than the one whose files it has. The folder of config.json names the latter.
    commit = Path(hf_hub_download(name, "config.json", tqdm_class=LateBar)).parent.name
    folder = snapshot_download(
        name, revision=commit, allow_patterns=wanted, ignore_patterns=unwanted, tqdm_class=LateBar
    )
    return Path(folder)


def repeatable_name(name: str) -> str:
    """`name` as it can be given again from any working folder."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if folder.exists() else name
