"""Listeners that keep a file with a row for each epoch, and for some rounds."""

import csv
import functools
import io
import json
import math
import os
import secrets
from abc import ABC, abstractmethod
from typing import Any

from paralleltrain import checks
from paralleltrain.errors import ParallelTrainError
from paralleltrain.listeners.base import Event, Listener, periods
from paralleltrain.listeners.output import Output, sharing_of

_VERSION = 1
_COUNTS = (
    "epoch",
    "rounds",
    "batches",
    "samples",
    "total_batches",
    "training_seconds",
    "bytes_sent",
)
_FIRST_COLUMNS = ["version", "run", "event", *_COUNTS, "loss"]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_MOST_BYTES = 1 << 30


class _RowWriter(Listener, ABC):
    needs_weights = False

    def __init__(
        self,
        path: str | os.PathLike[str],
        every_batches: int | None = None,
        *,
        every_steps: int | None = None,
    ) -> None:
        self._output = Output(checks.file("path", path))
        self.every_batches, self.every_steps = periods(every_batches, every_steps)
        #: Marks this run's rows, as others may share the file.
        self._run = f"run-{secrets.token_hex(4)}"
        self._rows = 0
        self._has_begun = self._has_resumed = False

    def on_fit_start(self, event: Event) -> None:
        # Read first, as catching up counts rows.
        kept = self._rows if self._has_resumed else None
        with self._output.preparing():
            rows = self._read()
            if self._output.backlog:
                self._rewrite(rows)
                self._output.catch_up()
                rows = self._read()
            own = [number for number, row in enumerate(rows) if row.get("run") == self._run]
            # Rows beyond the checkpoint tell of training that this fit does again.
            lost = set(() if kept is None else own[kept:])
            self._rewrite([row for number, row in enumerate(rows) if number not in lost])
        self._rows, self._has_begun, self._has_resumed = len(own) - len(lost), True, False

    def on_round_end(self, event: Event) -> None:
        self._add("round", event)

    def on_validation(self, event: Event) -> None:
        self._add("validation", event)

    def on_epoch_end(self, event: Event) -> None:
        self._add("epoch", event)

    def on_fit_end(self, event: Event) -> None:
        self._output.end_fit()

    def state_dict(self) -> dict[str, Any]:
        """The run's id and its number of rows, for a checkpoint."""
        return {"run": self._run, "rows": self._rows + self._output.backlog}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on with that run. The next fit drops its rows beyond the checkpoint."""
        self._run, self._rows, self._has_resumed = state["run"], state["rows"], True

    def _add(self, kind: str, event: Event) -> None:
        row = {"version": _VERSION, "run": self._run, "event": kind}
        row |= {name: getattr(event, name) for name in (*_COUNTS, "loss")} | sharing_of(event)
        if self.every_steps or kind == "validation":
            row["steps"] = event.steps
        row |= {f"metric_{n}" if n in row else n: value for n, value in event.metrics.items()}
        if not self._has_begun:  # It was added in the middle of a fit.
            self.on_fit_start(event)
        self._output.add(functools.partial(self._write, row))

    def _write(self, row: dict[str, Any]) -> None:
        if not self._output.path.exists():  # It has been deleted or rotated.
            self._rewrite([])
            self._rows = 0
        self._append(row)
        self._rows += 1

    def _read(self) -> list[dict[str, Any]]:
        path = self._output.path
        try:
            if path.stat().st_size > _MOST_BYTES:
                raise ValueError("it is over 1 GiB")
            return self._parse(path.read_text(encoding="utf-8-sig"))
        except UnicodeError:
            cause, fix = "it is not UTF-8", "Save it as UTF-8"
        except (ValueError, csv.Error) as error:
            cause, fix = str(error), "Move it away"
        raise ParallelTrainError(
            f"{type(self).__name__} cannot add to {path}: {cause}. The file is unchanged. "
            f"{fix}, or choose another path."
        )

    @abstractmethod
    def _parse(self, text: str) -> list[dict[str, Any]]:
        """Raises ValueError, with the cause, for what is not such a log."""

    @abstractmethod
    def _rewrite(self, rows: list[dict[str, Any]]) -> None: ...

    @abstractmethod
    def _append(self, row: dict[str, Any]) -> None: ...


class CSVListener(_RowWriter):
    """Adds a row to a CSV file after each epoch, and each validation within one.

    It also does after the round past each multiple of `every_batches`, or of `every_steps`.
    """

    _columns: list[str]
    _separator: str

    def _parse(self, text: str) -> list[dict[str, Any]]:
        # A spreadsheet may have saved it with another separator, which is then kept.
        self._separator = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        reader = csv.reader(io.StringIO(text), delimiter=self._separator, skipinitialspace=True)
        lines = [cells for cells in reader if any(map(str.strip, cells))]
        header, *body = lines or [_FIRST_COLUMNS]
        names = map(str.strip, header)
        self._columns = [n.lower() if n.lower() in _FIRST_COLUMNS else n for n in names]
        if missing := [name for name in _FIRST_COLUMNS if name not in self._columns]:
            raise ValueError(f"its first line must be the header, and lacks {missing[0]!r}")
        if len(set(self._columns)) < len(self._columns):
            raise ValueError("two of its columns have the same name, or none")
        if any(len(cells) > len(self._columns) for cells in body):
            raise ValueError("a row has more cells than the header")
        return [dict(zip(self._columns, cells, strict=False)) for cells in body]

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self._output.replace(self._lines(self._columns, rows, has_header=True))

    def _append(self, row: dict[str, Any]) -> None:
        # A spreadsheet would run a name that looks like a formula.
        row = {f"'{n}" if n.startswith(_FORMULA_STARTS) else n: value for n, value in row.items()}
        if not row.keys() <= {*self._columns}:
            rows = self._read()
            columns = list(dict.fromkeys([*self._columns, *row]))
            self._output.replace(self._lines(columns, rows, has_header=True))
            self._columns = columns
        self._output.append(self._lines(self._columns, [row]))

    def _lines(self, columns: list[str], rows: list[Any], has_header: bool = False) -> bytes:
        text = io.StringIO()
        writer = csv.DictWriter(text, columns, delimiter=self._separator, lineterminator="\n")
        if has_header:
            writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()


class JSONLinesListener(_RowWriter):
    """Like CSVListener, with a JSON object on each line. A number that is not finite is null."""

    def _parse(self, text: str) -> list[dict[str, Any]]:
        rows, lines = [], text.split("\n")
        for number, line in enumerate(lines, 1):
            try:
                rows += [{**json.loads(line)}] if line.strip() else []
            except (ValueError, TypeError, RecursionError):
                # A kill may have cut our last line short.
                if number < len(lines) or not line.startswith('{"version"'[: len(line)]):
                    raise ValueError(f"line {number} is not a JSON object") from None
        return rows

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self._output.replace("".join(json.dumps(row) + "\n" for row in rows).encode())

    def _append(self, row: dict[str, Any]) -> None:
        row = {n: None if type(v) is float and not math.isfinite(v) else v for n, v in row.items()}
        self._output.append(f"{json.dumps(row)}\n".encode())
