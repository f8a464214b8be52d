import re
from pathlib import Path

import pytest

from kgen_guard import UsageError
from kgen_guard.evals.compare.config import load_spec

CONFIG = """\
ops = ["softmax"]
problems = "level1"
samples = 10

[verify]
seed = 7
allow = "tf32"

[[models]]
model = "replay:replies.jsonl"

[[models]]
model = "openai:small"
name = "Sm\u00e5ll"
input_price = 1.25
output_price = 10
"""


def load(tmp_path, content, flags=None, prices=()):
    file = tmp_path / "study.toml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_spec(file, flags or {}, prices)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r\n\r\n"])
def test_a_config_loads_as_people_save_it(tmp_path, encoding, line_end):
    spec = load(tmp_path, CONFIG.rstrip().replace("\n", line_end).encode(encoding))
    assert (spec.samples, spec.k, spec.feedback, spec.problems) == (10, [1, 10], ["strict"], [tmp_path / "level1"])
    assert spec.verify == {"seed": 7, "allow": ("tf32",)}
    assert [(each.model, each.name, each.output_price) for each in spec.models] == [
        (f"replay:{tmp_path}/replies.jsonl", None, None),
        ("openai:small", "Sm\u00e5ll", 10),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CONFIG[: CONFIG.index("small")], "line 13, where the file ends"),
        (CONFIG[: CONFIG.index("output_price")], "line 12: models: give both"),
        (CONFIG[: CONFIG.index("[[models]]")], "names no models"),
        (CONFIG.encode("cp1252"), "line 14: not UTF-8"),
        (CONFIG.replace("samples", "sample"), "line 3: sample: unknown key"),
        (CONFIG.replace("samples = 10", "samples = true"), "line 3: samples: input should be a valid integer"),
        (CONFIG.replace('model = "openai', 'modle = "openai'), "line 13: models.modle: unknown key"),
        (CONFIG.replace("1.25", "-1"), "line 15: models.input_price"),
        (CONFIG.replace("1.25", "1,25"), "line 15"),
        (CONFIG.replace("seed = 7", 'seed = "x"'), "line 6: verify.seed"),
        (CONFIG.replace("seed = 7", 'checks = "loose"'), "line 5: verify: it has no checks"),
        ("k = [11]\n" + CONFIG, "pass@11 needs at least 11 samples"),
        ("#" * 2**20 + "\n", "larger than the limit"),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_a_mistake_is_named_with_its_line(tmp_path, content, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        load(tmp_path, content)


def test_flags_replace_the_files_values(tmp_path):
    spec = load(tmp_path, CONFIG, {"samples": 2, "verify": {"seed": 0}}, ["openai:small=2,3"])
    assert (spec.samples, spec.verify, spec.models[1].input_price) == (2, {"seed": 0, "allow": ("tf32",)}, 2)


@pytest.mark.parametrize(
    ("flags", "prices", "cause"),
    [
        ({"samples": 0}, [], "--samples: input should be greater than 0"),
        ({"feedback": ["harsh"]}, [], "--feedback: input should be 'strict', 'loose' or 'none'"),
        ({"requests_per_minute": float("nan")}, [], "--requests-per-minute"),
        ({}, ["scripted:hasty=1"], "MODEL=INPUT,OUTPUT"),
        ({}, ["other=1,2"], "not among the models"),
    ],
)
def test_a_bad_flag_is_named(flags, prices, cause):
    with pytest.raises(UsageError, match=cause):
        load_spec(None, flags, prices)


def test_the_documented_config_loads(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/compare.md").read_text(encoding="utf-8")
    assert len(load(tmp_path, re.search("```toml\n(.*?)```", manual, re.S)[1]).models) == 2
