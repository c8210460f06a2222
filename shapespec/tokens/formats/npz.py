"""The specs in NumPy's .npz archives."""

from __future__ import annotations

import zipfile

from shapespec.core.struct import ShapeDtypeStruct
from shapespec.tokens.formats.files import DataFileError, bad_file, reading
from shapespec.tokens.formats.npy import read_header


def read_specs(path: str) -> dict[str, ShapeDtypeStruct]:
    specs = {}
    with reading(path) as (file, _):
        try:
            with zipfile.ZipFile(file) as archive:
                for member in archive.infolist():
                    if not member.filename.endswith(".npy"):
                        continue
                    with archive.open(member) as stream:
                        header = read_header(f"{path}: {member.filename}", stream, member.file_size)
                    specs[member.filename.removesuffix(".npy")] = header.spec
                if archive.infolist() and not specs:
                    raise bad_file(path, "is a zip archive without a .npy file in it")
        except DataFileError:
            raise
        except Exception as error:  # each of zipfile's codecs has errors of its own
            cause = f"is not an .npz archive, or is damaged or cut short: {error}"
            raise bad_file(path, cause) from None
    return specs
