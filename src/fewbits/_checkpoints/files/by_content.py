"""Choose a file's reader by its first bytes."""

from pathlib import Path

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.mapping import LARGEST_HEADER
from fewbits._checkpoints.files.safetensors_file import read_safetensors
from fewbits._files import check_not_a_stand_in
from fewbits._words import counted

KINDS = "safetensors, GGUF, ONNX, .pt, .bin, .npy or .npz"


def read_one(path: Path, label: str) -> Checkpoint:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, so it cannot be memory-mapped")
    with path.open("rb") as file:
        head = file.read(64)
    # A safetensors file starts with its header's length in eight bytes, and then the header as JSON.
    has_header = head[8:].lstrip().startswith(b"{")
    if has_header and int.from_bytes(head[:8], "little") <= LARGEST_HEADER:
        return Checkpoint(label, read_safetensors(path))
    if not head:
        raise ValueError(f"{path} is empty. Copy it again.")
    if len(head) <= 8 and path.suffix in (".safetensors", ".npy", ".npz", ".gguf", ".pt", ".bin"):
        raise ValueError(f"{path} is cut short. Copy it again.")
    if head.startswith(b"GGUF"):
        from fewbits._checkpoints.files.gguf.read import read_gguf

        return read_gguf(path, label)
    is_torch_archive = head.startswith(b"PK\x03\x04") and _is_torch_archive(path)
    is_older_torch_file = head.startswith(b"\x80\x02\x8a")
    if is_torch_archive or is_older_torch_file:
        from fewbits._checkpoints.files.torch_file import read_torch

        return Checkpoint(label, read_torch(path, is_archive=is_torch_archive))
    if head.startswith(b"PK"):
        from fewbits._checkpoints.files.numpy_files import read_npz

        return Checkpoint(label, read_npz(path))
    if head.startswith(b"\x93NUMPY"):
        from fewbits._checkpoints.files.numpy_files import read_npy

        return Checkpoint(label, read_npy(path))
    check_not_a_stand_in(head, path)
    if path.suffix.lower() == ".onnx":
        from fewbits._checkpoints.files.onnx_file import read_onnx

        tensors, decoded = read_onnx(path)
        if not decoded:
            return Checkpoint(label, tensors)
        note = f"Decoded {counted(decoded, 'quantized tensor')} of {label}."
        return Checkpoint(label, tensors, notes=[note], is_quantized=True)
    if graph_format := {b"CIR0": "Circle", b"TFL3": "TFLite"}.get(head[4:8]):
        raise ValueError(f"{path} is a {graph_format} model. Only diff reads those, by running two on --inputs.")
    if has_header and (path.suffix == ".safetensors" or b"\0" in head[:8]):
        return Checkpoint(label, read_safetensors(path))
    if head.startswith(b"\x80"):
        raise ValueError(f"{path} is a pickle that torch.save did not make in its usual way, so it is not loaded")
    raise ValueError(f"{path} is not a {KINDS} file")


def _is_torch_archive(path: Path) -> bool:
    from fewbits._checkpoints.files.archives import opened

    with opened(path) as archive:
        return any(name.endswith("/data.pkl") for name in archive.namelist())
