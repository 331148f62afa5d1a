"""Handles a file that is not a binary ONNX model: one of ONNX's three text forms, or something else altogether."""

import re
import warnings

import onnx
from onnx import ModelProto

from tilework.core.errors import ModelError
from tilework.importer import limits
from tilework.system.shortage import raise_if_out_of_memory, require_memory

LFS_POINTER = b"version https://git-lfs"
_EXPORT = "\nhint: export the network to ONNX first, as with torch.onnx.export"
# Each pattern is tried on the start of a file that is no model.
_OTHER_FILES = {
    rb"\s*\Z": "it is empty",
    LFS_POINTER: "it is a Git LFS pointer\nhint: fetch the real file with git lfs pull",
    rb"\s*(?i:<!doctype html|<html|<head|<body|<\?xml|<!--)": (
        "it is an HTML or XML page\nhint: the download gave a page about the file; use the link to the raw file"
    ),
    rb"PK\x03\x04.*(data\.pkl|\.format_version)|\x80[\x02-\x05]": f"it is a PyTorch file or another pickle{_EXPORT}",
    rb"PK\x03\x04|\x1f\x8b": "it is a compressed archive\nhint: unpack it, and give the .onnx file inside",
    rb'.{4}\x00{4}\{\s*"': f"it is a safetensors file, which holds only weights{_EXPORT}",
    rb".{4}ORTM": "it is in ONNX Runtime's own .ort format\nhint: give the .onnx file that it was made from",
    rb".{4}TFL3": "it is a TensorFlow Lite model",
    rb"GGUF": "it is a GGUF file",
    rb"\x89HDF": "it is an HDF5 file, such as Keras writes",
    rb"\x93NUMPY": "it is a NumPy array",
}
_DAMAGED = "it is damaged, cut short or in another format"
_START = 1024
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_TEXT_FORMS = {"json": rb"\{", "textproto": rb"#|\w+\s*[:{]", "onnxtxt": rb"<|\w+\s*\("}  # by how each starts


def from_other_form(content: bytes, label: str, is_protobuf: bool) -> ModelProto:
    """Parse a model in a text form, or say what the file is instead. Its contents decide that, never its name."""
    reason = "it has no graph outputs" if is_protobuf else _DAMAGED
    start = content[:_START].removeprefix(_BYTE_ORDER_MARK)
    if other := next((what for pattern, what in _OTHER_FILES.items() if re.match(pattern, start, re.DOTALL)), None):
        raise ModelError(f"{label} is not an ONNX model: {other}")
    for form, pattern in _TEXT_FORMS.items():
        if re.match(pattern, start.lstrip()):
            try:
                return _from_text(content.decode("utf-8-sig"), form)
            except Exception as error:  # each parser has errors of its own
                raise_if_out_of_memory(error)
                detail = error.args[0].decode(errors="replace") if _message_is_bytes(error) else str(error)
                reason = f"as {form} text it is invalid: {' '.join(detail.split())[:200]}"
    if reason == _DAMAGED:  # older versions of protobuf give one error for damage and for lack of memory
        require_memory(2 * len(content), f"reading {label}")
    raise ModelError(f"{label} is not an ONNX model: {reason}")


def _message_is_bytes(error: Exception) -> bool:
    return bool(error.args) and isinstance(error.args[0], bytes)


def _from_text(text: str, form: str) -> ModelProto:
    limits.check_brackets(text)
    with warnings.catch_warnings(action="ignore"):  # that onnxtxt is experimental
        model = onnx.load_model_from_string(text, format=form)
    if not model.graph.output:
        raise ValueError("it has no graph outputs")
    return model
