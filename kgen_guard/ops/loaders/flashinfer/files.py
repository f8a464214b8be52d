"""Reads a definition with its workloads, in a form that can be sent to another process. Imports no torch."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from kgen_guard.core import plugins, sources
from kgen_guard.core.errors import UsageError
from kgen_guard.core.text import one_line
from kgen_guard.ops.loaders.documents import parse_json, read_document, validated

_LFS_POINTER = b"version https://git-lfs"
_Text = Annotated[str, Field(min_length=1)]


class AxisEntry(BaseModel):
    type: Literal["const", "var", "expr"]
    value: Annotated[int, Field(gt=0)] | None = None
    expression: str | None = None


class TensorEntry(BaseModel):
    shape: list[str] | None
    """None for a number."""
    dtype: str
    description: str | None = None


class Definition(BaseModel):
    name: _Text
    op_type: str | None = None
    description: str | None = None
    axes: dict[str, AxisEntry]
    inputs: Annotated[dict[str, TensorEntry], Field(min_length=1)]
    outputs: Annotated[dict[str, TensorEntry], Field(min_length=1)]
    reference: _Text
    constraints: list[str] | None = None
    custom_inputs_entrypoint: str | None = None


class InputSource(BaseModel):
    type: Literal["random", "scalar", "safetensors", "custom"]
    value: bool | int | float | None = None
    path: str | None = None
    tensor_key: str | None = None


class WorkloadEntry(BaseModel):
    axes: dict[str, Annotated[int, Field(ge=0, lt=2**40)]]
    inputs: dict[str, InputSource] = {}
    uuid: str = ""


@dataclass(frozen=True)
class DefinitionFiles:
    name: str
    path: Path | None
    digest: str
    """Of the contents, however they are spelled."""
    definition: Definition = field(compare=False)
    workloads: Sequence[tuple[str, WorkloadEntry]] = field(compare=False, default=())
    """Each with its file and line."""
    blobs: Mapping[str, Path] = field(compare=False, default_factory=dict)
    """The files of recorded tensors that are present, by the path that the workloads give."""


def read_definition(path: Path) -> DefinitionFiles:
    """Read a definition, and the workloads beside it or in its trace folder."""
    fields = parse_json(read_document(path, "definition"), path)
    if isinstance(fields, dict) and "reference" not in fields and path.with_name("reference.py").is_file():
        fields["reference"] = sources.read_text(path.with_name("reference.py"), "reference")
    definition = _definition(fields, path)
    workloads = [
        entry for file in _workload_files(path, definition.name) for entry in _workloads(file, definition.name)
    ]
    named = {source.path for _, workload in workloads for source in workload.inputs.values() if source.path}
    blobs = {name: blob for name in sorted(named) if (blob := _find_blob(name, path))}
    contents = [[workload.model_dump() for _, workload in workloads], {n: b.stat().st_size for n, b in blobs.items()}]
    return DefinitionFiles(definition.name, path, _digest(definition, contents), definition, workloads, blobs)


def definition_from_text(text: str) -> DefinitionFiles:
    """Return a definition that comes without files, and so without workloads."""
    definition = _definition(parse_json(text, "the definition"), "the definition")
    return DefinitionFiles(definition.name, None, _digest(definition, []), definition)


def _digest(definition: Definition, others: object) -> str:
    # The order of the inputs and outputs is that of the call, so it counts.
    order = [list(definition.inputs), list(definition.outputs)]
    return plugins.digest(json.dumps([definition.model_dump(), order, others], sort_keys=True))


def _definition(fields: Any, where: object) -> Definition:
    if isinstance(fields, dict) and "sources" in fields and "axes" not in fields:
        raise UsageError(one_line(f"{where} is a solution, and not a definition: give it as the candidate", 600))
    definition = validated(Definition, fields, where)
    for name, axis in definition.axes.items():
        needed = {"const": "value", "expr": "expression"}.get(axis.type)
        if needed and getattr(axis, needed) is None:
            raise UsageError(one_line(f"{where}: axes.{name}.{needed}: field required", 600))
    if definition.op_type == "sampling":
        raise UsageError(
            one_line(f"{definition.name} is a sampling op: its result is random, so no one result is the right one")
        )
    if definition.name.startswith("dsa_topk_indexer"):
        raise UsageError(one_line(f"{definition.name} returns a set of indices in any order, which is not supported"))
    return definition


def _workload_files(path: Path, name: str) -> list[Path]:
    beside = path.with_name("workload.jsonl") if path.stem == "definition" else path.with_suffix(".jsonl")
    if beside.is_file():
        return [beside]
    root = next((parent.parent for parent in path.absolute().parents if parent.name == "definitions"), None)
    files = (root / "workloads").rglob("*.jsonl") if root else ()
    return sorted(file for file in files if file.stem == name)


def _workloads(file: Path, name: str) -> list[tuple[str, WorkloadEntry]]:
    """Read a file whose lines are workloads, or traces that hold one."""
    found, text = [], read_document(file, "list of workloads")
    if text.lstrip().startswith("["):
        raise UsageError(one_line(f"{file} holds a JSON array, but must have one workload on each line", 600))
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip("\ufeff \t"):
            continue
        where, fields = f"{file}, line {number}", parse_json(line.lstrip("\ufeff"), file, number)
        if isinstance(fields, dict) and "workload" in fields:
            if fields.get("definition", name) != name:
                raise UsageError(one_line(f"{where}: definition: {fields['definition']!r} is not {name}", 600))
            fields = fields["workload"]
        workload = validated(WorkloadEntry, fields, where)
        for input_name, source in workload.inputs.items():
            for needed in {"scalar": ["value"], "safetensors": ["path", "tensor_key"]}.get(source.type, ()):
                if getattr(source, needed) is None:
                    raise UsageError(one_line(f"{where}: inputs.{input_name}.{needed}: field required", 600))
        found.append((where, workload))
    return found


def _find_blob(name: str, definition: Path) -> Path | None:
    """Find a file by its path from the trace folder. A Git LFS pointer stands for one that is absent."""
    for folder in definition.absolute().parents:
        try:
            with (folder / name).open("rb") as file:
                return None if file.read(len(_LFS_POINTER)) == _LFS_POINTER else folder / name
        except (OSError, ValueError):
            continue
    return None
