"""Which column of a table holds the text, and which the label."""

from collections.abc import Sequence
from statistics import mean

from easgd.data.readers.names import LABEL_NAMES, TEXT_NAMES, is_number, plain
from easgd.data.readers.table import Table
from easgd.data.readers.values import are_categories, are_values
from easgd.util.errors import UsageError

Choice = str | int | None
"""A name, a position from 0, or None to have it found."""


def find_columns(table: Table, text: Choice, label: Choice) -> tuple[int, int]:
    if table.width < 2:
        advice = table.source.option("separator", "CHARACTER")
        raise table.source.error(f"has one column, but needs a text and a label; if it has both, set {advice}")
    label_index = _chosen(table, "label_column", label)
    text_index = _chosen(table, "text_column", text)
    if label_index is None:
        label_index = _by_name(table, "label_column", LABEL_NAMES, taken=text_index)
    if text_index is None:
        text_index = find_text_column(table, None, taken=label_index)
    if label_index is None:
        others = [column for column in _filled_columns(table) if column != text_index]
        repeating = [column for column in others if _repeats(_cells(table, column))]
        label_index = _only(table, "label_column", others if len(others) == 1 else repeating)
    if text_index == label_index:
        raise table.source.error(f"cannot have its column {describe_column(table, text_index)} as both text and label")
    return text_index, label_index


def find_text_column(table: Table, choice: Choice, usual: str | None = None, taken: int | None = None) -> int:
    """`usual` is the name that it had in training."""
    if (found := _chosen(table, "text_column", choice)) is not None:
        return found
    if (found := _by_name(table, "text_column", (plain(usual),) if usual else (), taken)) is not None:
        return found
    if (found := _by_name(table, "text_column", TEXT_NAMES, taken)) is not None:
        # Any other of these names, such as "document", may as well stand above numbers.
        is_named = table.names and plain(table.names[found]) == TEXT_NAMES[0]
        return found if is_named else _if_text(table, found, has_rivals=False)
    columns = [column for column in _filled_columns(table) if column != taken]
    if taken is not None and table.names and any(plain(name) == TEXT_NAMES[0] for name in table.names):
        raise table.source.error("has nothing in its text column; a workbook's formulas need their values saved")
    if len(columns) > 1:
        columns = [column for column in columns if not all(map(is_number, _cells(table, column)))]
    for narrows in (_reads_as_prose, lambda cells: not _repeats(cells)):
        columns = [column for column in columns if narrows(_cells(table, column))] or columns
    lengths = {column: mean(map(len, _cells(table, column))) for column in columns}
    found = _only(table, "text_column", [column for column in columns if 2 * lengths[column] > max(lengths.values())])
    return _if_text(table, found, has_rivals=table.width > 2)


def _if_text(table: Table, column: int, has_rivals: bool) -> int:
    """A model would train on dates or ids without complaint, so the best of such columns is not good enough."""
    cells = _cells(table, column)
    if table.width == 1 or not cells or not (are_values(cells) or (has_rivals and are_categories(cells))):
        return column
    advice = table.source.option("text_column", "NAME_OR_POSITION")
    raise table.source.error(
        f"seems to have no text: the likeliest column, {describe_column(table, column)}, holds values such as "
        f"{cells[0][:40]!r}. If one of {_describe_all(table)} is the text, name it with {advice}"
    )


def _chosen(table: Table, option: str, choice: Choice) -> int | None:
    if choice is None:
        return None
    if isinstance(choice, str):
        names = table.names or []
        exact = [column for column, name in enumerate(names) if name == choice]
        if found := exact or [column for column, name in enumerate(names) if plain(name) == plain(choice)]:
            return _only(table, option, found)
    if str(choice).removeprefix("-").isdecimal() and -table.width <= int(choice) < table.width:
        return int(choice) % table.width
    every = _describe_all(table)
    raise table.source.error(f"has no column for {table.source.option(option, str(choice))}; its columns are {every}")


def _by_name(table: Table, option: str, known: Sequence[str], taken: int | None) -> int | None:
    filled = range(table.width) if taken is None and option == "text_column" else _filled_columns(table)
    names = {
        column: plain(name) for column, name in enumerate(table.names or ()) if column != taken and column in filled
    }
    for wanted in (known[:1], known):
        if found := [column for column, name in names.items() if name in wanted]:
            return _only(table, option, found)
    return None


def _only(table: Table, option: str, columns: list[int]) -> int:
    if len(columns) == 1:
        return columns[0]
    raise _ambiguous(table, option, columns or list(range(table.width)))


def _ambiguous(table: Table, option: str, columns: list[int]) -> UsageError:
    choices = ", ".join(describe_column(table, column) for column in columns[:30])
    advice = table.source.option(option, "NAME_OR_POSITION")
    return table.source.error(
        f"does not show which is the {option.replace('_', ' ')}; choose from {choices} with {advice}"
    )


def describe_column(table: Table, column: int) -> str:
    example = next(iter(_cells(table, column)), "")[:20]
    return (
        f"{column} ({table.names[column]!r})"
        if table.names and table.names[column]
        else f"{column} (as in {example!r})"
    )


def _describe_all(table: Table) -> str:
    return ", ".join(describe_column(table, column) for column in range(min(table.width, 30)))


def _cells(table: Table, column: int) -> list[str]:
    return [cells[column] for cells in table.sample if cells[column]]


def _filled_columns(table: Table) -> list[int]:
    return [column for column in range(table.width) if any(cells[column] for cells in table.sample)]


def _repeats(cells: list[str]) -> bool:
    return len(set(cells)) <= len(cells) / 2


def _reads_as_prose(cells: list[str]) -> bool:
    """Some scripts have no spaces, but ids and dates have only ASCII."""
    return mean((" " in cell and any(map(str.isalpha, cell))) or not cell.isascii() for cell in cells) > 0.3
