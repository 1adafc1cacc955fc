"""The documents of a corpus of any size: which files hold them, and their text, a piece at a time."""

import math
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from glob import glob
from pathlib import Path

from easgd.data.readers.columns import Choice, find_text_column
from easgd.data.readers.encoding import find_encoding
from easgd.data.readers.names import as_text
from easgd.data.readers.source import Source
from easgd.data.readers.table import TableFormat, open_table, refuse_unreadable

PIECE_CHARACTERS = 2**15
TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
# In a folder, a .json file is more often a description of the data than a part of it.
FOLDER_SUFFIXES = (".txt", ".text", ".md", ".rst", *(suffix for suffix in TABLE_SUFFIXES if suffix != ".json"))
# The tokenizer starts a new word at a space or line end that follows anything else, so a cut there changes no token.
UP_TO_LAST_WORD_END = re.compile(r".*\S(?=[ \n])", re.DOTALL)


def find_files(source: Source) -> list[Source]:
    """`source` names a file, a folder or a pattern."""
    if source.path.is_dir():
        paths = _files_matching("**/*", source.path)
        known = [path for path in paths if path.suffix.lower() in FOLDER_SUFFIXES]
        advice = f"a pattern such as '{source.path / '**' / '*.py'}' takes any file"
        if not known:
            raise source.error(f"has no file that ends in {', '.join(FOLDER_SUFFIXES)}; {advice}")
        if others := sorted(set(paths) - set(known)):
            source.note(
                f"has {len(others):,} file(s) of other kinds, such as {others[0]}, which are left out; {advice}"
            )
        paths = known
    elif not source.path.exists() and re.search(r"[*?\[]", source.name):
        if not (paths := _files_matching(str(source.path), Path())):
            raise source.error("matches no file")
    else:
        paths = [source.path]
    files = [replace(source, name=str(path), notes=[]) for path in paths]
    for file in files:
        file.require_size(math.inf)
    return files


def _files_matching(pattern: str, folder: Path) -> list[Path]:
    """Unlike `Path.glob`, this leaves out hidden files and folders, such as `.git`."""
    paths = (folder / name for name in glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207
    return sorted(path for path in paths if not path.is_dir())


def read_documents(file: Source, options: TableFormat, text_column: Choice) -> Iterator[Iterator[str]]:
    """A text file is one document, and a table has one in each row. Each comes as its pieces."""
    if file.path.suffix.lower() in TABLE_SUFFIXES and file.path.stat().st_size:
        names = [text_column] if isinstance(text_column, str) else []
        table = open_table(file, options, names, unlabelled=True)
        column = find_text_column(table, text_column)
        name = table.names[column] if table.names else str(column)
        if text_column is None and table.width > 1 and name != "text":
            # Without the file's name, so that a thousand shards give one warning.
            advice = file.option("text_column", "NAME_OR_POSITION")
            file.notes.append(f"Of the tables in {file.key}, only the column {name!r} is read; {advice} chooses")
        for _, cells in table.rows:
            text = re.sub(r"\r\n?", "\n", as_text(cells[column]))
            yield _pieces(text[start : start + PIECE_CHARACTERS] for start in range(0, len(text), PIECE_CHARACTERS))
    else:
        refuse_unreadable(file)
        with file.path.open(encoding=find_encoding(file, options.encoding)) as stream:
            yield _pieces(iter(lambda: stream.read(PIECE_CHARACTERS), ""))


def _pieces(blocks: Iterator[str]) -> Iterator[str]:
    """The same text, cut between words where it has any, and with one spelling of accents."""
    held = ""
    for block in blocks:
        if len(held) >= PIECE_CHARACTERS:
            cut = found.end() if (found := UP_TO_LAST_WORD_END.match(held)) else len(held)
            yield unicodedata.normalize("NFC", held[:cut])
            held = held[cut:]
        held += block
    if held:
        yield unicodedata.normalize("NFC", held)
