"""A `shapes.py` beside a problem lists further sizes of its task."""

import pytest

from kgen_guard.ops.loaders import resolve_op
from support.problems import problem, saved

OWN = {"rows": 64, "columns": 96}


def load(folder, shapes):
    (folder / "shapes.py").write_bytes(shapes.encode())
    return resolve_op(saved(folder, problem("return x.relu()")))


@pytest.mark.parametrize(
    "text",
    [
        'SHAPES = [{"rows": 64, "columns": 96}, {"rows": 7}]',
        '\ufeff"""Sizes."""\r\n\r\nSHAPES: list = [\r\n  {"ROWS": 7, "Columns": 96},  # a comment\r\n]\r\n',
        'raise SystemExit("the file is read, and never run")\nSHAPES = ({"rows": 7},)',
    ],
)
def test_listed_sizes_are_the_tasks(text, tmp_path):
    op = load(tmp_path, text)
    assert (op.task_sizes, op.warnings) == ([OWN, {"rows": 7, "columns": 96}], ())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("SHAPES = make()", "literal list"),
        ("SHAPES = [", "literal list"),
        ('SHAPES = [{"depth": 3}]', "'depth': 3 is not a positive size"),
        ('SHAPES = [{"rows": 0}]', "'rows': 0 is not a positive size"),
        ("SHAPES = [" + "{}, " * 65 + "]", "more than 64"),
    ],
)
def test_a_list_that_does_not_fit_is_named_and_left_out(text, cause, tmp_path):
    op = load(tmp_path, text)
    assert op.task_sizes == [OWN] and cause in op.warnings[0]
