"""`rows.jsonl`: one line for each finished row, on disk before the next is counted."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from kgen_guard.core.errors import UsageError
from kgen_guard.evals.audit.records import AuditRow


class RowStore:
    """Holds only an index in memory. A later line with the same id replaces an earlier one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._index: dict[str, tuple[str, int, bool]] = {}
        path.touch()
        with path.open("r+b") as file:
            offset = 0
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    file.truncate(offset)  # The process died while writing it, so the row was never finished.
                elif line.strip():
                    self._note(self._parse(line, number), offset)
                offset += len(line)

    def has(self, row_id: str, digest: str, conclusive: bool = False) -> bool:
        known = self._index.get(row_id)
        return known is not None and known[0] == digest and (known[2] or not conclusive)

    def add(self, row: AuditRow) -> None:
        try:
            with self._path.open("ab") as file:
                offset = file.tell()
                file.write(row.model_dump_json().encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise UsageError(f"cannot write {self._path}: {error.strerror}") from None
        self._note(row, offset)

    def read(self, ids: Iterator[str]) -> Iterator[AuditRow]:
        with self._path.open("rb") as file:
            for row_id in filter(self._index.__contains__, ids):
                file.seek(self._index[row_id][1])
                yield AuditRow.model_validate_json(file.readline())

    def _note(self, row: AuditRow, offset: int) -> None:
        self._index[row.id] = (row.digest, offset, row.report is not None and row.report.verdict != "inconclusive")

    def _parse(self, line: bytes, number: int) -> AuditRow:
        try:
            return AuditRow.model_validate_json(line)
        except ValidationError:
            raise UsageError(
                f"{self._path}, line {number}, is damaged or from another version; delete it to verify that row again"
            ) from None
