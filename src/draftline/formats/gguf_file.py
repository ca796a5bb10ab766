"""Any GGUF file as Python values and torch tensors. The `gguf` package is imported only once one is touched."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftline.errors import InputError


def is_gguf(name: str | Path) -> bool:
    """Whether `name` stands for a GGUF file, and not for a folder or a Hugging Face name."""
    path = Path(name).expanduser()
    return path.is_file() or (path.suffix == ".gguf" and not path.exists())


class GgufFile:
    """A file's keys and its tensors' shapes. The tensors themselves stay on the disk until they are asked for."""

    def __init__(self, path: Path) -> None:
        import gguf

        self.path = path
        try:
            reader = gguf.GGUFReader(path)
            self.keys = {name: _read_value(field) for name, field in reader.fields.items()}
        except (ValueError, IndexError, KeyError) as error:
            raise InputError(f"{path} is damaged, or is no GGUF file ({error}). Check the path.") from error
        self._tensors = {tensor.name: tensor for tensor in reader.tensors}
        # GGUF lists the innermost dimension first.
        self.shapes = {tensor.name: torch.Size(tensor.shape.tolist()[::-1]) for tensor in reader.tensors}

    def tensor(self, name: str) -> Tensor:
        """Read a tensor. One of 16 bits keeps its number format, and a quantised one becomes fp32."""
        import gguf

        stored = self._tensors[name]
        if stored.tensor_type == gguf.GGMLQuantizationType.BF16:
            values = torch.tensor(stored.data).view(torch.bfloat16)
        elif stored.data.dtype == np.uint8:
            values = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        else:
            values = torch.tensor(stored.data)
        return values.reshape(self.shapes[name])


def open_gguf(name: str | Path) -> GgufFile:
    """Open a GGUF file. The last one is remembered, because parsing a vocabulary takes seconds."""
    path = Path(name).expanduser().absolute()
    try:
        status = path.stat()
        return _open_version(path, status.st_ino, status.st_size, status.st_mtime_ns)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path.") from error


@functools.lru_cache(maxsize=1)
def _open_version(path: Path, *version: int) -> GgufFile:
    return GgufFile(path)


def _read_value(field: Any) -> Any:
    """A key's value, such that `write_gguf` gives it the type that llama.cpp expects."""
    from gguf import GGUFValueType

    value = field.contents()
    if field.types == [GGUFValueType.FLOAT32]:
        return float(str(np.float32(value)))  # the shortest decimal, so that 1e-6 comes back as 1e-6
    if field.types[1:] in ([GGUFValueType.UINT8], [GGUFValueType.INT8]):
        return np.array(value).astype(np.uint8).tobytes()
    return value


def write_gguf(path: Path, architecture: str, keys: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write a file. Whole numbers become uint32, or int32 within a list, and other numbers float32."""
    import gguf

    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif isinstance(value, bytes):
            writer.add_array(key, value)
        elif value != []:  # the package cannot write an empty list
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        values = tensor.contiguous()
        if values.dtype == torch.bfloat16:  # NumPy has no such type
            writer.add_tensor(name, values.view(torch.int16).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, values.numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
