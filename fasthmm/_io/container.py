"""The file: a header, a JSON document and the bytes of its arrays."""

import os
import shutil
import struct
import uuid
import zlib
from pathlib import Path

FORMAT = 1
_MAGIC = b"\x89fasthmm"
# Every format begins this way, so that any release can tell a newer file from a damaged one.
_FIELDS = struct.Struct("<8sIQQI")  # Magic, format, bytes of JSON, bytes of arrays, their CRC-32.
_CHECK = struct.Struct("<I")  # The CRC-32 of those fields.
_HEADER_SIZE = _FIELDS.size + _CHECK.size


def write(path: Path, document: bytes, arrays: bytes | bytearray) -> None:
    """Replace the file in one step, so that a failure leaves the old one whole."""
    checksum = zlib.crc32(arrays, zlib.crc32(document))
    fields = _FIELDS.pack(_MAGIC, FORMAT, len(document), len(arrays), checksum)
    target = path.resolve()  # A link keeps pointing at the file.
    if target.exists() and not target.is_file():
        raise ValueError(f"path must name a regular file, but {path} is not one")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.writelines([fields, _CHECK.pack(zlib.crc32(fields)), document, arrays])
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error  # Not the draft's name.
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> tuple[bytes, bytes]:
    """The document and the arrays. No more is read than the file really holds."""
    with path.open("rb") as file:
        header = file.read(_HEADER_SIZE)
        size = os.fstat(file.fileno()).st_size
        if not _MAGIC.startswith(header[: len(_MAGIC)]):
            raise ValueError(f"{path} is not a fasthmm model: it begins with {header[:8]!r}")
        if len(header) < _HEADER_SIZE:
            raise ValueError(f"{path} is truncated: it has only {len(header)} bytes")
        fields = header[: _FIELDS.size]
        if header[_FIELDS.size :] != _CHECK.pack(zlib.crc32(fields)):
            raise ValueError(f"{path} is corrupt: its header fails its checksum")
        _, version, document_size, arrays_size, checksum = _FIELDS.unpack(fields)
        if version > FORMAT:
            raise ValueError(
                f"{path} is from a newer fasthmm: it has format {version}, and this release "
                f"reads up to {FORMAT}"
            )
        if size != (expected := _HEADER_SIZE + document_size + arrays_size):
            fault = "truncated" if size < expected else "corrupt"
            raise ValueError(f"{path} is {fault}: it has {size:,} bytes instead of {expected:,}")
        document, arrays = file.read(document_size), file.read(arrays_size)
    if zlib.crc32(arrays, zlib.crc32(document)) != checksum:
        raise ValueError(f"{path} is corrupt: its content fails its checksum")
    return document, arrays
