"""Pairs kernels with their problems, from a folder or a JSONL file, one at a time."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kgen_guard.core import plugins, sources
from kgen_guard.core.errors import UsageError
from kgen_guard.core.text import natural_order, one_line
from kgen_guard.evals.audit.records import Sample
from kgen_guard.ops.loaders import check_name, shapes_beside

_SAMPLE = re.compile(r"level_(\d+)_problem_(\d+)_sample_(\d+)_kernel")
_KERNEL_FIELDS = ("kernel", "kernel_code", "candidate", "custom_model_src")
_PROBLEM_FIELDS = ("problem", "reference_code", "reference", "original_model_src")
_ID_FIELDS = ("id", "task_id", "name")
_KERNEL_ENDINGS = ("", ".py", ".md", ".txt")
_MAX_LINE = 8 * sources.MAX_SOURCE_BYTES


@dataclass(frozen=True)
class InputRow:
    """One kernel with its op or problem, or the `error` that makes it unusable."""

    id: str
    kernel: str = ""
    kernel_path: str | None = None
    op: str | None = None
    problem: str = ""
    problem_path: Path | None = None
    shapes: str = ""
    """The text of the `shapes.py` beside the problem."""
    sample: Sample | None = None
    error: str | None = None

    @property
    def digest(self) -> str:
        return plugins.digest(ascii((self.kernel, self.op, self.problem + self.shapes, self.error)))[:32]


class InputSet:
    """The rows of a folder or JSONL file, read anew at each iteration. Raises UsageError if none can be used."""

    def __init__(self, source: Path, problems: Path | None = None, op: str | None = None) -> None:
        self.source, self._op = source, op
        if not source.exists():
            raise UsageError(f"{source} does not exist")
        if op is not None and problems is not None:
            raise UsageError("give either --op NAME or --problems DIR")
        self._op_source = ""
        if op is not None and (own := plugins.split(op)):
            self._op_source = sources.read_text(own[0], "op file")
        elif op is not None:
            check_name(op)
        elif source.is_dir():
            self._problems = _ProblemIndex(problems or _kernelbench_beside(source))

    def __iter__(self) -> Iterator[InputRow]:
        return self._from_folder() if self.source.is_dir() else self._from_jsonl()

    def _from_folder(self) -> Iterator[InputRow]:
        files = [path for path in files_under(self.source) if path.suffix in _KERNEL_ENDINGS]
        samples = [path for path in files if _SAMPLE.fullmatch(path.stem)]
        for path in samples or (path for path in files if not re.match("readme|licen[cs]e|__init__", path.stem, re.I)):
            match = _SAMPLE.fullmatch(path.stem)
            sample = Sample(**dict(zip(Sample.model_fields, map(int, match.groups()), strict=True))) if match else None
            name = os.fsencode(path.relative_to(self.source)).decode(errors="backslashreplace")
            # The op file's source stands in for the problem, so that a change to it changes the digest.
            row = InputRow(name, op=self._op, problem=self._op_source, sample=sample)
            try:
                row = replace(row, kernel=sources.read_text(path, "kernel"), kernel_path=str(path))
                if self._op is None:
                    problem = self._problems.find(path, sample)
                    text = sources.read_text(problem, "problem")
                    row = replace(row, problem=text, problem_path=problem, shapes=shapes_beside(problem))
            except UsageError as error:
                row = replace(row, error=one_line(str(error)))
            yield row

    def _from_jsonl(self) -> Iterator[InputRow]:
        seen: Counter[str] = Counter()
        for number, line in enumerate(_lines(self.source), 1):
            if not line.strip("\ufeff\x1a \t\r\n"):
                continue
            row = InputRow(f"line {number}")
            try:
                fields = _parse(line)
                name = next((one_line(str(fields[key]), 200) for key in _ID_FIELDS if key in fields), row.id)
                seen[name] += 1
                row = InputRow(name if seen[name] == 1 else f"{name} #{seen[name]}")
                row = self._filled(row, fields)
            except UsageError as error:
                row = replace(row, error=one_line(f"line {number}: {error}"))
            yield row

    def _filled(self, row: InputRow, fields: dict[str, Any]) -> InputRow:
        kernel, kernel_path = self._text(fields, _KERNEL_FIELDS, "kernel")
        row = replace(row, kernel=kernel, kernel_path=str(kernel_path) if kernel_path else None)
        if (op := fields.get("op") or self._op) is None or any(fields.get(key) for key in _PROBLEM_FIELDS):
            problem, problem_path = self._text(fields, _PROBLEM_FIELDS, "problem")
            return replace(row, problem=problem, problem_path=problem_path, shapes=shapes_beside(problem_path))
        if op == self._op:
            return replace(row, op=op, problem=self._op_source)
        check_name(name := str(op).strip())
        return replace(row, op=name)

    def _text(self, fields: dict[str, Any], keys: tuple[str, ...], what: str) -> tuple[str, Path | None]:
        """Return the source that a row holds, or that it names by a path relative to the JSONL file."""
        if isinstance(place := fields.get(f"{what}_path"), str):
            return sources.read_text(self.source.parent / place, what), self.source.parent / place
        text = next((fields[key] for key in keys if isinstance(fields.get(key), str)), None)
        if text is None:
            raise UsageError(f'the row has no string under "{keys[0]}" or "{what}_path"')
        return sources.checked(text, what), None


class _ProblemIndex:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise UsageError(f"the problems folder {folder} does not exist")
        self._folder = folder
        self._files = [path for path in files_under(folder) if path.suffix == ".py"]

    def find(self, kernel: Path, sample: Sample | None) -> Path:
        if sample is None:
            wanted = f"named {kernel.stem}.py or {kernel.parent.name}/reference.py"
            found = [path for path in self._files if path.stem == kernel.stem]
            found = [path for path in found if path.parent.name == kernel.parent.name] or found
            # A problem may also be a folder with a reference.py, and its kernels lie in a folder of the same name.
            found = found or [path for path in self._files if path.parts[-2:] == (kernel.parent.name, "reference.py")]
        else:
            wanted = f"numbered {sample.problem} in level {sample.level}"
            found = [path for path in self._files if path.name.startswith(f"{sample.problem}_")]
            found = [path for path in found if re.findall(r"\d+", path.parent.name) in ([str(sample.level)], [])]
        if len(found) != 1:
            raise UsageError(f"{self._folder} has {len(found) or 'no'} problems {wanted}")
        return found[0]


def _kernelbench_beside(run: Path) -> Path:
    """Find the problems of a run. KernelBench keeps `runs/NAME` beside its `KernelBench` folder of problems."""
    for parent in run.resolve().parents[:3]:
        if (parent / "KernelBench" / "level1").is_dir():
            return parent / "KernelBench"
    raise UsageError(f"say what the kernels in {run} must compute, with --problems DIR or --op NAME")


def files_under(folder: Path) -> Iterator[Path]:
    """Yield the files in natural order, leaving out hidden ones and our own run folders."""
    for parent, folders, names in os.walk(folder):
        ours = {name for name in folders if Path(parent, name, "job.json").exists()}
        folders[:] = sorted({n for n in folders if not n.startswith((".", "__"))} - ours, key=natural_order)
        yield from (Path(parent, name) for name in sorted(names, key=natural_order) if not name.startswith("."))


def _lines(path: Path) -> Iterator[str]:
    """Yield the file's lines. The rest of one that is too long is skipped without being held in memory."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding, errors="replace") as text:
            while line := (rest := text.readline(_MAX_LINE + 1)):
                while rest and not rest.endswith("\n"):
                    rest = text.readline(_MAX_LINE)
                yield line
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None


def _parse(line: str) -> dict[str, Any]:
    if len(line) > _MAX_LINE:
        raise UsageError(f"the line is longer than the limit of {_MAX_LINE >> 20} MiB")
    try:
        fields = json.loads(line.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"not valid JSON ({getattr(error, 'msg', error)}); each line must be one object") from None
    if not isinstance(fields, dict):
        raise UsageError("each line must be one JSON object")
    return fields
