"""A report's parts, and how they are written in HTML and in Markdown. Every string in a part is text, never markup."""

import html
import re
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass

from sb3_ext.runs.plot_style import printable

_MEDIA_TYPES = {"png": "image/png", "svg": "image/svg+xml"}
FORMATS = tuple(_MEDIA_TYPES)
_NUMERIC = re.compile(r"([-+\d.,e()]|\s|to|of)*")
# Markdown's own marks, GitHub's mathematics, and what it would turn into a link. An underscore in a word is safe.
_ACTIVE_IN_MARKDOWN = re.compile(r"[\\`*\[\]<>|&$~@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|#$")

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>sb3-ext report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 1200px; margin: 2em auto;
  padding: 0 1em; }
h1, h2, h3, p, li { overflow-wrap: anywhere; }
h2 { margin-top: 2em; padding-bottom: .2em; border-bottom: 1px solid #ddd; }
nav { display: flex; flex-wrap: wrap; gap: .2em 1.2em; }
a { color: #2a6fb0; }
img { display: block; width: 100%; margin: 1em 0; }
div { overflow-x: auto; margin: 1em 0; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: .25em .7em; text-align: left; vertical-align: top; border-bottom: 1px solid #eee; max-width: 28em;
  overflow-wrap: break-word; }
th { border-bottom: 1px solid #999; vertical-align: bottom; }
.number { text-align: right; }
td.number { white-space: nowrap; }
.marked { background: #fff4e0; }
</style>
"""


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Items:
    texts: Sequence[str]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    marked: Sequence[bool] = ()  # the rows to draw the eye to

    @property
    def numeric_columns(self) -> list[bool]:
        return [all(_NUMERIC.fullmatch(row[index]) for row in self.rows) for index in range(len(self.header))]


@dataclass(frozen=True)
class Picture:
    file_name: str  # safe in a path and in a link
    description: str
    contents: bytes


Part = Heading | Paragraph | Items | Table | Picture


def as_html(parts: Sequence[Part]) -> str:
    """The first part is the title. Figures are images and not inline SVG, so that nothing in them can be live."""
    sections = [(index, part) for index, part in enumerate(parts) if isinstance(part, Heading) and part.level == 2]
    links = "".join(f'<a href="#part-{index}">{_html_text(part.text)}</a>' for index, part in sections)
    title, *body = (_html(part, index) for index, part in enumerate(parts))
    return _HEAD + "\n".join([title, f"<nav>{links}</nav>", *body, "</html>\n"])


def _html(part: Part, index: int) -> str:
    match part:
        case Heading(text, level):
            return f'<h{level} id="part-{index}">{_html_text(text)}</h{level}>'
        case Paragraph(text):
            return f"<p>{_html_text(text)}</p>"
        case Items(texts):
            return f"<ul>{''.join(f'<li>{_html_text(text)}</li>' for text in texts)}</ul>"
        case Picture(file_name, description, contents):
            source = f"data:{_MEDIA_TYPES[file_name.rpartition('.')[2]]};base64,{b64encode(contents).decode()}"
            return f'<img alt="{_html_text(description)}" src="{source}">'
    return _html_table(part)


def _html_table(table: Table) -> str:
    classes = [' class="number"' * is_numeric for is_numeric in table.numeric_columns]

    def row(tag: str, texts: Sequence[str], is_marked: bool = False) -> str:
        cells = "".join(f"<{tag}{kind}>{_html_text(text)}</{tag}>" for kind, text in zip(classes, texts, strict=True))
        return f'<tr class="marked">{cells}</tr>' if is_marked else f"<tr>{cells}</tr>"

    body = (row("td", *pair) for pair in zip(table.rows, table.marked or [False] * len(table.rows), strict=True))
    return "\n".join(["<div><table>", row("th", table.header), *body, "</table></div>"])


def _html_text(text: str) -> str:
    return html.escape(printable(text))


def as_markdown(parts: Sequence[Part]) -> str:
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
    """Padded, so that it reads in a terminal too."""
    columns = []
    for texts, is_numeric in zip(zip(table.header, *table.rows, strict=True), table.numeric_columns, strict=True):
        title, *cells = (_markdown_text(text, starts_a_line=False) for text in texts)
        width, pad = min(max(3, *map(len, [title, *cells])), 70), str.rjust if is_numeric else str.ljust
        rule = pad(":" * is_numeric, width, "-")
        columns.append([pad(title, width), rule, *(pad(cell, width) for cell in cells)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True))


def _markdown_text(text: str, starts_a_line: bool = True) -> str:
    escaped = _ACTIVE_IN_MARKDOWN.sub(r"\\\g<0>", printable(text).strip())
    return f"\\{escaped}" if starts_a_line and escaped.startswith(("-", "+", "#")) else escaped
