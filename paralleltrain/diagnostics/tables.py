"""Tables in plain text."""

from collections.abc import Sequence


def text(rows: Sequence[Sequence[str]], left_columns: int = 1) -> str:
    """The first row is the header. The first `left_columns` are flush left, the rest right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def line(row: Sequence[str]) -> str:
        cells = enumerate(zip(row, widths, strict=True))
        return "  ".join(c.ljust(w) if at < left_columns else c.rjust(w) for at, (c, w) in cells)

    rule = ["-" * width for width in widths]
    return "\n".join(line(row).rstrip() for row in (rows[0], rule, *rows[1:]))
