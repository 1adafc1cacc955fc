"""Images in a folder or an archive, as squares of one size."""

import io
import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from easgd.data.readers.source import Source

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jfif")


def read_images(source: Source, size: int) -> Iterator[tuple[PurePosixPath, Tensor]]:
    """Each image's path within the source, and its bytes (size, size, 3). Hidden files are passed over."""
    others = []
    try:
        for name, data in _files(source):
            if any(part.startswith((".", "__MACOSX")) and part != ".." for part in name.parts):
                continue
            if name.suffix.lower() in SUFFIXES:
                yield name, _decode(source, name, data, size)
            else:
                others.append(name)
    except (OSError, EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error, RuntimeError, KeyError) as error:
        raise source.error(f"cannot be read as a folder, tar or zip of images: {str(error).splitlines()[0]}") from None
    if others:
        source.note(f"has {len(others):,} file(s) that are left out as not images, such as {others[0]}")


def listing(source: Source) -> list[tuple[str, int, int]]:
    """What changes when any file does, at far less cost than reading them."""
    try:
        stats = {path: path.stat() for path in (_walk(source.path) if source.path.is_dir() else [source.path])}
    except OSError as error:
        raise source.error(f"cannot be read: {error}") from None
    return [(str(path.absolute()), stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()]


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if Path(parent, name).resolve() not in seen)  # a link may loop
        files += [Path(parent, name) for name in names]
    return sorted(files)


def _files(source: Source) -> Iterator[tuple[PurePosixPath, bytes | Path]]:
    path = source.path
    if path.is_dir():
        yield from ((PurePosixPath(file.relative_to(path)), file) for file in _walk(path))
    elif path.suffix.lower() in SUFFIXES:
        yield PurePosixPath(path.name), path
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as zipped:
            yield from ((PurePosixPath(f.filename), zipped.read(f)) for f in zipped.infolist() if not f.is_dir())
    else:
        with tarfile.open(path) as archive:
            for member in archive:
                if file := archive.extractfile(member) if not member.isdir() else None:
                    yield PurePosixPath(member.name), file.read()
            # `tarfile` takes a cut within a header for the end.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it is cut short")


def _decode(source: Source, name: PurePosixPath, data: bytes | Path, size: int) -> Tensor:
    try:
        image: Image.Image = Image.open(data if isinstance(data, Path) else io.BytesIO(data))
        image.draft("RGB", (size, size))  # a large JPEG decodes much faster at a fraction of its size
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # converting would clip it to white
            image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return torch.from_numpy(np.array(ImageOps.fit(image.convert("RGB"), (size, size))))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise source.error(f"has an image that cannot be read, {name} ({error}); mend or remove it") from None
