"""Find a LoRA adapter among the models that someone else's server lists. Its base would answer without it."""

import os
from pathlib import Path
from typing import Any

from draftline.errors import InputError
from draftline.system.progress import log

# The entries of /v1/models by name. In an adapter's, `root` is where it was loaded from, and `parent` names its base.
Listing = dict[str, dict[str, Any]]


def find_adapter_model(listed: Listing, adapter: str, base: str | None, url: str, remedy: str) -> str:
    """The name under which the server at `url` applies `adapter`. `remedy` ends the refusal if there is none."""
    # An adapter may lie beside its base's weights, and then has its name.
    matches = [name for name in list_adapter_models(listed, adapter) if not _is_base(listed, name, base)]
    if len(matches) == 1:
        return matches[0]
    for name in matches:
        if _is_same(_root(listed, name), adapter):
            return name

    children = [name for name, entry in listed.items() if _is_base(listed, str(entry.get("parent")), base)]
    if len(children) == 1 and not _has_other_folder(listed, children[0], adapter):
        log.warning(f"{children[0]}, the only adapter of {base} at {url}, is taken for {adapter}. Check that it is.")
        return children[0]
    raise InputError(
        f"No model at {url} can be told to be the adapter {adapter}: it lists {', '.join(listed) or 'none'}. "
        f"Serve the adapter (in vLLM, --enable-lora --lora-modules NAME={adapter}). {remedy}"
    )


def list_adapter_models(listed: Listing, adapter: str) -> list[str]:
    """The models that have the adapter's name, or were loaded from there. The server's folders may lie elsewhere."""
    matches = []
    for name in listed:
        is_named = _ends_alike(name, adapter) or _ends_alike(_root(listed, name), adapter)
        if _is_same(_root(listed, name), adapter) or (is_named and not _has_other_folder(listed, name, adapter)):
            matches.append(name)
    return matches


def is_base_of_adapter(listed: Listing, name: str, adapter: str) -> bool:
    """Whether the server lists `adapter` as a child of the model `name`."""
    return any(listed[match].get("parent") == name for match in list_adapter_models(listed, adapter))


def _is_base(listed: Listing, name: str, base: str | None) -> bool:
    if base is None or name not in listed or listed[name].get("parent"):
        return False
    return _ends_alike(name, base) or _ends_alike(_root(listed, name), base)


def _root(listed: Listing, name: str) -> str:
    return str(listed[name].get("root") or name)


def _has_other_folder(listed: Listing, name: str, adapter: str) -> bool:
    """Whether the model was loaded from a folder that is on this machine too, and is not the adapter's."""
    root = _root(listed, name)
    if not Path(root).is_absolute() or not os.path.isdir(root):
        return False
    return Path(adapter).expanduser().is_dir() and not _is_same(root, adapter)


def _is_same(first: str, second: str) -> bool:
    return _resolve(first) == _resolve(second)


def _ends_alike(first: str, second: str) -> bool:
    return os.path.basename(_resolve(first)) == os.path.basename(_resolve(second))


def _resolve(name: str) -> str:
    """One spelling for a name. Unlike pathlib's, these calls do not fail on a folder that we may not read."""
    return os.path.realpath(os.path.expanduser(name))
