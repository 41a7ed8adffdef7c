"""Tables for a notebook's output cell.

They set no colour of text or ground, so that they follow the notebook's theme. Their styles are inline, since a style
sheet would reach the whole notebook.
"""

import html
from collections.abc import Collection, Sequence

from fsl_fast.evaluation.report.text import shortened

MAX_CELL = 100  # characters
MAX_NOTE = 400
THUMBNAIL = 64  # the height of a picture, in CSS pixels
CELL_STYLE = "padding:3px 10px;vertical-align:middle;border-bottom:1px solid rgba(128,128,128,.3)"
NOT_MATH = "tex2jax_ignore mathjax_ignore"  # or a notebook would typeset what stands between two $ in a name


def text_cell(text: str, max_length: int = MAX_CELL) -> str:
    """Return the HTML that shows this text as it is, or its two ends if it is long."""
    return f"<bdi>{html.escape(shortened(text, max_length))}</bdi>"


def picture_cell(url: str | None) -> str:
    """Return the HTML of a thumbnail, from a data URL."""
    if url is None:
        return ""
    style = f"height:{THUMBNAIL}px;width:auto;max-width:{3 * THUMBNAIL}px;object-fit:contain;display:block;margin:0"
    return f'<img src="{url}" alt="" style="{style}"/>'


def html_table(
    title: str,
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    *,
    right: Collection[int] = (),
    notes: Sequence[str] = (),
) -> str:
    """Return a table with a title above and notes below, which are text. The cells of `header` and `rows` are HTML.

    The columns in `right` are aligned to the right.
    """

    def line(tag: str, cells: Sequence[str]) -> str:
        parts = []
        for column, cell in enumerate(cells):
            alignment = "right;white-space:nowrap" if column in right else "left"
            parts.append(f'<{tag} style="{CELL_STYLE};text-align:{alignment}">{cell}</{tag}>')
        return f"<tr>{''.join(parts)}</tr>"

    def paragraph(text: str, style: str) -> str:
        return f'<p style="margin:4px 0;{style}">{html.escape(shortened(text, MAX_NOTE))}</p>'

    head = f"<thead>{line('th', header)}</thead>" if header else ""
    body = "".join(line("td", cells) for cells in rows)
    return "".join(
        [
            f'<div class="{NOT_MATH}" style="overflow-x:auto">',
            paragraph(title, "font-weight:600"),
            f'<table style="border-collapse:collapse;margin:0;color:inherit">{head}<tbody>{body}</tbody></table>',
            *(paragraph(note, "font-size:.9em;opacity:.8") for note in notes),
            "</div>",
        ]
    )
