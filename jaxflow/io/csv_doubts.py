"""Rows of a CSV file that may not be what they were taken for."""

from collections.abc import Collection

from jaxflow.core.errors import FormatError
from jaxflow.core.extras import import_extra
from jaxflow.io.csv_table import TextTable
from jaxflow.io.csv_values import is_date
from jaxflow.io.opening import warn

_TOTALS = {"total", "totals", "grand total", "sum"}


def check_rows(table: TextTable, *, refuse: bool) -> None:
    """Refuse, or else warn of, a row of units or totals, which would pass for an example."""
    if row := table.layout.second_header():
        line, doubt = (
            row.line,
            f"{row.cells[:6]} stands above columns of numbers, so it looks like units or a second header",
        )
    elif label := _label_of_totals(table):
        line, doubt = (
            table.line_of(len(table) - 1),
            f"the last row is marked {label!r}, so it looks like a row of totals",
        )
    else:
        return
    message = (
        f"{table.path}, line {line}: {doubt}. Leave it out with skip_lines=[{line}], or keep it by "
        "stating header=, delimiter= and dtypes=."
    )
    if refuse:
        raise FormatError(message)
    warn(message)


def check_titles(table: TextTable) -> None:
    """Warn of rows that were passed over though nothing shows that they are titles."""
    if titles := table.layout.doubtful_titles:
        warn(
            f"{table.path}, line {titles[0].line}: {titles[0].cells[:6]} was taken for a title, and passed "
            f"over. If it is one, say so with skip_lines={[row.line for row in titles]}; if it names the "
            "columns, give it a cell for each and pass header=True."
        )


def check_guessed_header(table: TextTable, numbers: Collection[int]) -> None:
    """Warn where the row taken for names looks like the data below it. These columns are searched whole."""
    pc, head = import_extra("pyarrow.compute", "tables"), table.layout.head
    if head is None or table.layout.is_evident:
        return
    table.read(numbers)
    rows = [row.cells for row in table.layout.sample if len(row.cells) == len(head.cells)]
    for number, name in enumerate(head.cells):
        is_like_data = any(row[number] == name or (is_date(name) and is_date(row[number])) for row in rows)
        if name and (
            is_like_data or (number in table.cells and pc.index(table.cells[number], name).as_py() >= 0)
        ):
            warn(
                f"{table.path}, line {head.line}: {head.cells[:6]} was taken for the names of the columns, but "
                f"{name!r} is like the values below it. If it is a row of data, pass header=False; if not, "
                "header=True."
            )
            return


def _label_of_totals(table: TextTable) -> str | None:
    pc = import_extra("pyarrow.compute", "tables")
    for number, label in enumerate(table.last_row() if len(table) > 2 else ()):
        if label.lower().rstrip(":") in _TOTALS:
            table.read([number])
            if pc.index(table.cells[number], label).as_py() == len(table) - 1:
                return label
    return None
