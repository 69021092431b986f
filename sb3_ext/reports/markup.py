"""A report's parts, and how they are written in HTML and in Markdown. Every string in a part is text, never markup."""

import re
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2
from rich import box

from sb3_ext.runs.plot_style import printable
from sb3_ext.tables import text_table

_MEDIA_TYPES = {"png": "image/png", "svg": "image/svg+xml"}
FORMATS = tuple(_MEDIA_TYPES)
_NUMERIC = re.compile(r"([-+\d.,e()]|\s|to|of)*")
# Markdown's own marks, GitHub's mathematics, and what it would turn into a link. An underscore in a word is safe.
_ACTIVE_IN_MARKDOWN = re.compile(r"[\\`*\[\]<>|&$~@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|#$")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("sb3_ext.reports", "."),
    autoescape=True,
    finalize=lambda value: printable(str(value)),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["kind"] = lambda part: type(part).__name__


@dataclass(frozen=True)
class Heading:
    """The title of a section."""

    text: str
    level: int = 2


@dataclass(frozen=True)
class Paragraph:
    """Running text."""

    text: str


@dataclass(frozen=True)
class Items:
    """A list with bullets."""

    texts: Sequence[str]


@dataclass(frozen=True)
class Table:
    """Rows of text, whose columns of numbers are aligned to the right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    marked: Sequence[bool] = ()  # the rows to draw the eye to

    @property
    def numeric_columns(self) -> list[bool]:
        return [all(_NUMERIC.fullmatch(row[index]) for row in self.rows) for index in range(len(self.header))]


@dataclass(frozen=True)
class Picture:
    """A rendered figure. A page shows it as an image and not as inline SVG, so that nothing in it can be live."""

    file_name: str  # safe in a path and in a link
    description: str
    contents: bytes

    @property
    def data_url(self) -> str:
        return f"data:{_MEDIA_TYPES[self.file_name.rpartition('.')[2]]};base64,{b64encode(self.contents).decode()}"


Part = Heading | Paragraph | Items | Table | Picture


def as_html(parts: Sequence[Part]) -> str:
    """Write a page that needs no other file. The first part is its title."""
    return _TEMPLATES.get_template("page.html.jinja").render(title=parts[0], parts=parts[1:])


def as_markdown(parts: Sequence[Part]) -> str:
    """Write Markdown that links to the pictures' files."""
    return "\n\n".join(map(_markdown, parts)) + "\n"


def _markdown(part: Part) -> str:
    match part:
        case Heading(text, level):
            return f"{'#' * level} {_markdown_text(text)}"
        case Paragraph(text):
            return _markdown_text(text)
        case Items(texts):
            return "\n".join(f"- {_markdown_text(text)}" for text in texts)
        case Picture(file_name, description):
            return f"![{_markdown_text(description)}]({file_name})"
    return _markdown_table(part)


def _markdown_table(table: Table) -> str:
    """Write a table whose columns are padded, so that it reads in a terminal too."""
    header, *rows = ([_markdown_text(text, starts_a_line=False) for text in row] for row in (table.header, *table.rows))
    right = [index for index, is_numeric in enumerate(table.numeric_columns) if is_numeric]
    titles, rule, *lines = text_table(header, rows, right, box.MARKDOWN).split("\n")
    # Rich's rule does not say how the columns are aligned.
    dashes = (f"{cell[:-1]}:" if index in right else cell for index, cell in enumerate(rule[1:-1].split("|")))
    return "\n".join([titles, f"|{'|'.join(dashes)}|", *lines])


def _markdown_text(text: str, starts_a_line: bool = True) -> str:
    escaped = _ACTIVE_IN_MARKDOWN.sub(r"\\\g<0>", printable(text).strip())
    return f"\\{escaped}" if starts_a_line and escaped.startswith(("-", "+", "#")) else escaped
