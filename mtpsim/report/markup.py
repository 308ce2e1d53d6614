"""A table as Markdown, HTML or LaTeX, and for the terminal. In each, text stays text."""

import re
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from itertools import product

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

# These two are of LaTeX's article class.
ROWS_ON_A_PAGE = 36
LETTERS_ON_A_LINE = 92
LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: "{" + character + "}" for character in "[]*"},  # after a row's end, these would be arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    "\ufffd": "?",
}


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    caption: str
    headings: list[str]
    rows: list[list[str]]
    names: int = 1  # the columns on the left that hold text; the rest hold numbers
    keys: int = 1  # those that say which row it is, if they are more


def _markdown(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|~$#]", r"\\\g<0>", text)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(LATEX)))


def as_markdown(table: Table) -> str:
    rule = [":--" if index < table.names else "--:" for index in range(len(table.headings))]
    head, *body = ([_markdown(cell) for cell in row] for row in (table.headings, *table.rows))
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *body)) + f"\n{_markdown(table.caption)}\n"


def as_html(table: Table) -> str:
    head, *body = ([escape(cell) for cell in row] for row in (table.headings, *table.rows))
    rows = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in body)
    heading = f"<thead><tr><th>{'</th><th>'.join(head)}</th></tr></thead>"
    return f"<table>{heading}<tbody>{rows}</tbody></table><p>{escape(table.caption)}</p>"


def as_latex(table: Table) -> str:
    """It needs no package. A table that is too long or too wide for a page goes on in further floats."""
    lines = list[str]()
    parts = -(-len(table.rows) // ROWS_ON_A_PAGE) or 1
    headings = [textwrap.wrap(heading, 9, break_long_words=False, break_on_hyphens=False) for heading in table.headings]
    step = -(-len(table.rows) // parts)
    for columns, part in product(_columns_that_fit(table, headings, LETTERS_ON_A_LINE), range(parts)):
        opening = [rf"\caption{{{_latex(table.caption)}}}", rf"\label{{tab:{table.name.replace('_', '-')}}}"]
        if lines:
            opening = [rf"\caption{{{_latex(table.title)}, continued.}}"]
        sides = ["l" if at < table.names else "r" for at in columns]
        stacked = (r"\\".join(map(_latex, headings[at])) for at in columns)
        head = " & ".join(rf"\shortstack[{side}]{{{cell}}}" for side, cell in zip(sides, stacked, strict=True))
        body = (" & ".join(_latex(row[at]) for at in columns) + r" \\" for row in table.rows[part * step :][:step])
        lines += [
            *(r"\begin{table}[htbp]", r"\centering\footnotesize\setlength{\tabcolsep}{3pt}", *opening),
            *(
                rf"\begin{{tabular}}{{{''.join(sides)}}}",
                r"\hline\noalign{\smallskip}",
                head + r" \\",
                r"\hline",
                *body,
                r"\hline",
            ),
            *(r"\end{tabular}", r"\end{table}"),
        ]
    return "\n".join(lines) + "\n"


def _columns_that_fit(table: Table, headings: list[list[str]], room: int) -> list[list[int]]:
    """As few groups as fit, of like width. Each opens with the columns that name the rows."""
    widths = [
        2 + max(map(cell_len, ["", *heading, *(row[at] for row in table.rows)])) for at, heading in enumerate(headings)
    ]
    naming = list(range(max(table.names, table.keys)))

    def within(letters: int) -> list[list[int]]:
        groups = [list(naming)]
        for at in range(len(naming), len(widths)):
            if groups[-1] != naming and sum(widths[column] for column in (*groups[-1], at)) > letters:
                groups.append(list(naming))
            groups[-1].append(at)
        return groups

    fewest = len(within(room))
    return next(groups for letters in range(room + 1) if len(groups := within(letters)) == fewest)


def table_files(tables: Iterable[Table]) -> dict[str, bytes]:
    kinds = {"md": as_markdown, "tex": as_latex}
    return {f"table_{table.name}.{kind}": write(table).encode() for table in tables for kind, write in kinds.items()}


def print_table(table: Table) -> None:
    """One that is wider than the terminal is printed in parts, so that no number is cut."""
    console = Console(width=None if sys.stdout.isatty() else 200)  # in a file, no cell needs to wrap
    headings = [heading.split() for heading in table.headings]
    for part, columns in enumerate(_columns_that_fit(table, headings, console.width - 2)):
        shown = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
        for at in columns:
            named = at < table.names
            shown.add_column(
                Text("\n".join(headings[at])), justify="left" if named else "right", overflow="fold", no_wrap=not named
            )
        for row in table.rows:
            shown.add_row(*(Text(row[at]) for at in columns))
        if part:
            console.line()
        console.print(shown)
