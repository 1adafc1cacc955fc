"""The documents of a corpus of any size: which files hold them, and their text, a piece at a time."""

import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from glob import glob
from itertools import chain
from pathlib import Path

from easgd.data.readers.columns import Choice, find_text_column
from easgd.data.readers.encoding import find_encoding
from easgd.data.readers.names import as_text
from easgd.data.readers.source import Source, unpacked
from easgd.data.readers.table import NoRowsError, TableFormat, open_table, refuse_unreadable
from easgd.util.extras import import_extra

PIECE_CHARACTERS = 2**15
TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".xlsx")
SUFFIXES = (".txt", ".text", ".md", ".rst", *TABLE_SUFFIXES)
# In a folder, a .json file is more often a description of the data than a part of it, and .arrow is a cache.
FOLDER_SUFFIXES = [suffix for suffix in SUFFIXES if suffix not in (".json", ".arrow")]
# The tokenizer starts a new word at a space or line end that follows anything else, so a cut there changes no token.
UP_TO_LAST_WORD_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)
HUB_NAME = re.compile(r"(?P<path>\w[\w.-]*/[\w.-]+)(?::(?P<subset>[^:]+))??(?::(?P<split>[^:]+))?")
HUB_SPLITS = {"data.train": "train", "data.val": "validation", "data.test": "test"}
EMPTY_FILES = "empty file(s), which are skipped"
EMPTY_ROWS = "empty row(s), which are skipped"


def find_files(source: Source) -> list[Source]:
    """`source` names a file, a folder, a pattern, or a data set that is on the hub or that `datasets` has saved."""
    if (source.path / "dataset_dict.json").is_file() or any(source.path.glob("data-*-of-*.arrow")):
        paths = _arrow_files(source, None)
    elif source.path.is_dir():
        paths = _files_matching("**/*", source.path)
        known = [path for path in paths if path.suffix.lower() in FOLDER_SUFFIXES or _is_archived_data(path)]
        known = known or [path for path in paths if path.suffix.lower() == ".json"]
        advice = f"a pattern such as '{source.path / '**' / '*.py'}' takes any file"
        if not known:
            raise source.error(f"has no file that ends in {', '.join(FOLDER_SUFFIXES)} or .json; {advice}")
        if others := sorted(set(paths) - set(known)):
            source.note(
                f"has {len(others):,} file(s) of other kinds, such as {others[0]}, which are left out; {advice}"
            )
        if {"README.md"} < {path.name for path in known}:
            source.note("has a README.md, which is read as data; a pattern in place of the folder can leave it out")
        paths = known
    elif not source.path.exists() and re.search(r"[*?\[]", source.name):
        if not (paths := _files_matching(str(source.path), Path())):
            raise source.error("matches no file")
    elif (name := HUB_NAME.fullmatch(source.name)) and not (source.path.parent.exists() or source.suffix in SUFFIXES):
        paths = _arrow_files(source, name)
    else:
        paths = [source.path]
    files = [replace(source, name=str(path), notes=[]) for path in paths]
    for file in files:
        file.require_size(math.inf)
    return files


def notes_of(files: list[Source]) -> list[str]:
    """After the files of one `find_files` have been read."""
    return [*dict.fromkeys(note for file in files for note in file.notes), *files[0].counted()]


def _is_archived_data(path: Path) -> bool:
    """Beside its unpacked copy, an archive would give each document twice."""
    return unpacked(path).suffix.lower() in SUFFIXES and not unpacked(path).exists()


def _files_matching(pattern: str, folder: Path) -> list[Path]:
    """Unlike `Path.glob`, this leaves out hidden files and folders, such as `.git`."""
    paths = (folder / name for name in glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207
    return sorted(path for path in paths if not path.is_dir())


def _arrow_files(source: Source, hub_name: re.Match[str] | None) -> list[Path]:
    """The files in which `datasets` keeps one split."""
    datasets = import_extra("datasets", "hf", f"{source.key}={source.name}, which is taken for a data set,")
    try:
        if hub_name:
            found = datasets.load_dataset(hub_name["path"], hub_name["subset"])
        else:
            found = datasets.load_from_disk(str(source.path))
    except Exception as error:  # the hub, the network and each format have errors of their own
        raise source.error(f"is neither a file nor a data set that can be loaded: {error}") from None
    if isinstance(found, dict):
        split = (hub_name and hub_name["split"]) or HUB_SPLITS[source.key]
        if split not in found:
            raise source.error(f"has no split {split!r}, only {', '.join(found)}; NAME:SPLIT chooses one on the hub")
        found = found[split]
    return [Path(file["filename"]) for file in found.cache_files]


def read_documents(
    file: Source, options: TableFormat, text_column: Choice, cut: re.Pattern[str] = UP_TO_LAST_WORD_END
) -> Iterator[Iterator[str]]:
    """A text file is one document, and a table has one in each row. Each comes as its pieces."""
    if file.suffix not in TABLE_SUFFIXES or not file.path.stat().st_size:
        refuse_unreadable(file)
        with file.open(find_encoding(file, options.encoding)) as stream:
            if not (first := stream.read(PIECE_CHARACTERS)):
                file.count(EMPTY_FILES)
            if re.match(r'\s*(\[\s*)?\{\s*"', first):
                file.count("file(s) that look like JSON, and are read as plain text unless their names end in .jsonl")
            yield _pieces(chain([first], iter(lambda: stream.read(PIECE_CHARACTERS), "")), cut)
        return
    try:
        table = open_table(file, options, [text_column] if isinstance(text_column, str) else [], unlabelled=True)
    except NoRowsError:
        file.count(EMPTY_FILES)
        return
    column = find_text_column(table, text_column)
    name = table.names[column] if table.names else str(column)
    if text_column is None and table.width > 1 and name != "text":
        # Without the file's name, so that a thousand shards give one warning.
        advice = file.option("text_column", "NAME_OR_POSITION")
        file.notes.append(f"Of the tables in {file.key}, only the column {name!r} is read; {advice} chooses")
    for number, cells in table.rows:
        if not (text := re.sub(r"\r\n?", "\n", as_text(cells[column]))):
            file.count(EMPTY_ROWS, number)
        if isinstance(cells[column], list | dict):
            file.count(f"row(s) whose {name!r} is a list or a record, which is learned as JSON text", number)
        yield _pieces((text[start : start + PIECE_CHARACTERS] for start in range(0, len(text), PIECE_CHARACTERS)), cut)


def _pieces(blocks: Iterator[str], cut: re.Pattern[str]) -> Iterator[str]:
    """The same text, cut between words where it has any, and with one spelling of accents."""
    held = ""
    for block in blocks:
        if len(held) >= PIECE_CHARACTERS:
            end = found.end() if (found := cut.match(held)) else len(held)
            yield unicodedata.normalize("NFC", held[:end])
            held = held[end:]
        held += block
    if held:
        yield unicodedata.normalize("NFC", held)
