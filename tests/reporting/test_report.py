"""`kgen-guard report`: what it reads from each kind of run, and the formats that need no browser."""

import codecs
import csv
import io
import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from kgen_guard.core.errors import UsageError
from kgen_guard.core.records import GateResult, LooseResult, Probe, Timing
from kgen_guard.core.run_folder import open_folder
from kgen_guard.evals.audit.records import AuditJob
from kgen_guard.evals.compare.records import Price
from kgen_guard.evals.compare.store import Comparison
from kgen_guard.reporting import escaping, wording
from kgen_guard.reporting.figures import figures
from kgen_guard.reporting.readers import read_run
from kgen_guard.reporting.readers.builder import diff
from kgen_guard.reporting.records import Study
from kgen_guard.reporting.writers import FORMATS, choose_formats, write
from kgen_guard.reporting.writers.exports import as_csv, as_json, as_junit, as_markdown
from kgen_guard.reporting.writers.tables import tables
from support import made_runs
from support.made_reports import finding, report
from support.made_runs import HOSTILE, made_round

STORED = Path(__file__).parents[1] / "stored/v1"
SVG = "{http://www.w3.org/2000/svg}"
ACTIVE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200e\u200f\u2028\u202a-\u202e\u2066-\u2069\ufffe\uffff]")


def rows_of(study):
    return list(csv.DictReader(io.StringIO(as_csv(study))))


def table(study, title):
    (found,) = [each for each in tables(study) if each.title == title]
    return [dict(zip(found.header, row, strict=True)) for row in found.rows]


def drawn(study):
    return {figure.name: ElementTree.fromstring(figure.svg) for figure in figures(study)}


def texts(svg):
    return [text.text for text in svg.iter(f"{SVG}text")]


def junit_results(study):
    cases = ElementTree.fromstring(as_junit(study)).iter("testcase")
    return {(case.get("classname"), case.get("name")): [(x.tag, x.get("type")) for x in case] for case in cases}


def every_output(study):
    return {name: render(study) for name, (_, render) in FORMATS.items()}


def test_a_comparison_keeps_the_figures_of_compare(tmp_path):
    study = read_run(made_runs.two_models(tmp_path, k=(1, 2), prices={"hasty": Price(input=1000, output=10_000)}))
    assert study.scores == Comparison(tmp_path).summary().scores
    assert [(tally.rates.loose.value, tally.rates.strict.value) for tally in study.tallies] == [(0.75, 0.75), (1, 0)]
    # Wilson's interval for 3 of 4.
    assert table(study, "pass@k")[0]["Strict"] == "75.0 [30.1, 95.4]"
    assert [row["Cost"] for row in table(study, "Cost and speed")] == [wording.NOTHING, "1.4000"]


def test_provider_failures_and_inconclusive_runs_stand_apart(tmp_path):
    study = read_run(made_runs.two_models(tmp_path))
    assert study.finished
    assert "accepts 5 of 5 final scripted kernels" in wording.lead(study)
    assert "Counted apart: 1 inconclusive run, 1 provider failure." in wording.lead(study)
    assert list(table(study, "How each attempt ended")[1].values()) == [
        "hasty (scripted)",
        "0",
        "2",
        "0",
        "1",
        "1",
        "0",
    ]
    assert junit_results(study) == {
        ("careful (scripted)", "softmax #1"): [],
        ("careful (scripted)", "softmax #2"): [],
        ("careful (scripted)", "matmul #1"): [],
        ("careful (scripted)", "matmul #2"): [("failure", "no_kernel")],
        ("hasty (scripted)", "softmax #1"): [("failure", "fail")],
        ("hasty (scripted)", "softmax #2"): [("error", "provider_error")],
        ("hasty (scripted)", "matmul #1"): [("failure", "fail")],
        ("hasty (scripted)", "matmul #2"): [("error", "inconclusive")],
    }
    root = ElementTree.fromstring(as_junit(study))
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["8", "3", "2", "0"]
    last = [(row["outcome"], row["loose"], row["deciding"]) for row in rows_of(study)[-4:]]
    assert last == [("fail", "pass", "true"), ("no_code", "", "false"), ("fail", "fail", "false"),
                    ("inconclusive", "", "true")]  # fmt: skip


def test_marks_lie_where_the_axis_says(tmp_path):
    svg = drawn(read_run(made_runs.two_models(tmp_path)))["loose-against-strict"]
    ticks = {text.text: float(text.get("x")) for text in svg.iter(f"{SVG}text")}
    strict = [float(circle.get("cx")) for circle in svg.iter(f"{SVG}circle")][1:]  # The first is the legend's.
    loose = [float(box.get("x")) + float(box.get("width")) / 2 for box in svg.iter(f"{SVG}rect")][1:]
    assert strict == pytest.approx([ticks["75"], ticks["0"]])
    assert loose == pytest.approx([ticks["75"], ticks["100"]])


def test_scripted_models_are_labelled_in_every_figure_and_output(tmp_path):
    long = f"{'a' * 40} scripted {'b' * 90}"
    played = {"softmax": [["missed", "hard"]]}
    study = read_run(made_runs.comparison(tmp_path, {long: played, "real": {"softmax": [["pass"]]}}, real=["real"]))
    pictures = drawn(study)
    assert len(pictures) == 3
    for svg in pictures.values():
        assert len([text for text in texts(svg) if text and "scripted" in text]) == 1
        assert "real" in texts(svg)
    assert wording.lead(study).startswith("Leaving the scripted models aside, the loose check accepts 1 of 1 ")
    assert [row["scripted"] for row in rows_of(study)] == ["true", "true", "false"]
    assert all("scripted" in text for text in every_output(study).values())


def test_an_unfinished_comparison_says_so(tmp_path):
    made_runs.comparison(tmp_path, {"one": {"softmax": [["pass"], ["missed"], []]}, "two": {"softmax": []}})
    study = read_run(tmp_path)
    assert [attempt.outcome for attempt in study.attempts] == ["pass", *["unfinished"] * 5]
    assert "5 of 6 attempts are unfinished" in as_markdown(study)
    assert all("Unfinished run." in figure.caption for figure in figures(study))
    assert "too few attempts were counted" in texts(drawn(study)["loose-against-strict"])
    assert junit_results(study)["kgen-guard", "the run is complete"] == [("error", "unfinished")]


def test_an_audit_is_counted(tmp_path):
    kinds = ["pass", "pass", "missed", "hard", "fail", "inconclusive", "unusable"]
    study = read_run(made_runs.audit(tmp_path, {f"k{11 - at}": kind for at, kind in enumerate(kinds)}))
    assert [attempt.name for attempt in study.attempts] == [f"k{number}" for number in range(5, 12)]
    (tally,) = study.tallies
    assert (tally.rates.loose.value, tally.rates.strict.value, tally.accepted_tolerance_free.value) == (0.8, 0.4, 0.25)
    assert tally.failing_by_gate == {"CMP-01": 1, "CMP-03": 1, "RES-01": 1}
    assert tally.accepted_failing_by_gate == {"CMP-03": 1, "RES-01": 1}
    assert list(table(study, "Where the checks disagree")[0].values())[1:5] == ["2", "2", "0", "1"]
    assert list(table(study, "Outcomes")[0].values())[1:] == ["2", "3", "1", "1"]


def test_a_stored_loose_audit_claims_nothing_strict():
    study = read_run(STORED / "audit")
    assert [(attempt.name, attempt.outcome) for attempt in study.attempts] == [("a", "fail"), ("b é", "unusable")]
    assert study.tallies[0].rates.strict is None
    assert "Strict check" not in texts(drawn(study)["loose-against-strict"])
    assert "Only the loose check ran" in every_output(study)["html"]


def test_an_extra_gate_gets_a_column(tmp_path):
    plain = report()
    own = GateResult(id="MY-GATE", title="mine", status="fail", findings=[finding("MY-GATE")])
    extended = plain.model_copy(update={"verdict": "fail", "gates": [*plain.gates, own]})
    study = read_run(made_runs.audit(tmp_path, {"a": plain, "b": extended}))
    assert [row["MY-GATE"] for row in rows_of(study)] == ["", "fail"]
    assert "MY-GATE" in texts(drawn(study)["failures-by-gate"])


def test_rows_as_an_editor_or_a_dying_process_leaves_them(tmp_path):
    file = made_runs.audit(tmp_path, {}, ended=False) / "rows.jsonl"
    lines = [made_runs.audit_line(*row) for row in [("a", "inconclusive"), ("b", "fail"), ("a", "pass"), ("c", "pass")]]
    file.write_bytes(codecs.BOM_UTF8 + b"\n".join(lines).replace(b"\n", b"\r\n")[:-40])
    study = read_run(tmp_path)
    assert [(attempt.name, attempt.outcome) for attempt in study.attempts] == [("a", "pass"), ("b", "fail")]
    assert not study.finished
    assert "Line 7 of rows.jsonl, the last, is cut off" in study.notices[0]
    file.write_bytes(lines[0] + b"{oops\n" + lines[1])
    with pytest.raises(UsageError, match=r"rows\.jsonl, line 2, is damaged"):
        read_run(tmp_path)


def test_an_audit_whose_set_changed_says_so(tmp_path):
    with (made_runs.audit(tmp_path, {"a": "pass"}, fail_fast=True) / "rows.jsonl").open("ab") as rows:
        rows.write(made_runs.audit_line("b", "fail"))
    changed, first_only = read_run(tmp_path).notices
    assert "counts 1 row, but the folder holds 2" in changed
    assert "lower bounds" in first_only


def test_a_run_under_way_is_left_alone_and_resumes(tmp_path):
    made_runs.audit(tmp_path, {"a": "pass"}, ended=False)
    job = AuditJob.model_validate_json((tmp_path / "job.json").read_bytes())
    with open_folder(tmp_path, job), (tmp_path / "rows.jsonl").open("ab", buffering=0) as rows:
        rows.write(b'{"schema_version": 1, "id"')
        before = {file: file.read_bytes() for file in tmp_path.iterdir()}
        written = {write(read_run(tmp_path), tmp_path, name) for name in FORMATS}
        assert {file: file.read_bytes() for file in set(tmp_path.iterdir()) - written} == before
    with open_folder(tmp_path, job) as folder:
        assert folder.file("report.html").is_file()


def test_a_loop_has_each_prompt_and_diff(tmp_path):
    study = read_run(made_runs.loop(tmp_path, ["missed", "no_code", "pass", "fail"]))
    (attempt,) = study.attempts
    assert (attempt.outcome, attempt.deciding, study.tallies[0].rates) == ("pass", 2, None)
    assert [entry.diff_from for entry in attempt.entries] == [None, None, 1, 3]
    assert attempt.entries[2].diff == "@@ -1,2 +1,2 @@\n def softmax(x):\n-    return 1\n+    return 3"
    assert attempt.entries[2].prompt == "The prompt of round 3."
    assert texts(drawn(study)["repair-curve"])[-6:-1] == ["Strict check", "fail", "none", "pass", "fail"]


def test_a_huge_kernel_is_shown_as_replaced_whole():
    assert diff("a\n" * 4000, "a\n" * 4000) == ""
    assert diff("a\n" * 4000, "b").splitlines() == ["@@ -1,4000 +1,1 @@", *["-a"] * 4000, "+b"]


@pytest.mark.parametrize(
    ("rounds", "ended", "result"),
    [
        (["missed", "no_code"], True, ("failure", "fail")),
        (["missed", "provider_error"], True, ("error", "provider_error")),
        (["no_code"], True, ("error", "inconclusive")),
        (["missed"], False, ("skipped", None)),
        ([], False, ("skipped", None)),
    ],
)
def test_how_a_loop_ended(tmp_path, rounds, ended, result):
    study = read_run(made_runs.loop(tmp_path, rounds, ended=ended))
    assert junit_results(study)["scripted", "softmax"] == [result]
    assert ("The loop has not ended" in every_output(study)["html"]) != ended


def test_an_interrupted_round_shows_its_prompt(tmp_path):
    (made_runs.loop(tmp_path, ["missed", "pass"], ended=False) / "round-02/round.json").unlink()
    last = read_run(tmp_path).attempts[0].entries[-1]
    assert (last.round, last.outcome, last.prompt) == (2, "unfinished", "The prompt of round 2.")


@pytest.mark.parametrize("kind", ["audit", "compare"])
def test_a_run_with_nothing_done_yet(tmp_path, kind):
    if kind == "audit":
        (made_runs.audit(tmp_path, {}, ended=False) / "rows.jsonl").unlink()
    else:
        made_runs.comparison(tmp_path, {"one": {"softmax": [[]]}})
    assert "The run holds no verdict." in every_output(read_run(tmp_path))["html"]


def test_a_suspect_time_is_never_a_speedup(tmp_path):
    def timed(number, **fields):
        timing = Timing(device="H200", probe=Probe(sizes={}), baseline="gold", baseline_ms=3, **fields)
        return made_round(number, "pass", timing=timing)

    rounds = [timed(1, candidate_ms=2), timed(2, candidate_ms=0.001, suspect="faster than memory allows")]
    study = read_run(made_runs.loop(tmp_path, rounds, hardware="H200"))
    assert [row["Speed-up"] for row in table(study, "Rounds")] == ["1.50\N{MULTIPLICATION SIGN}", "suspect"]
    assert [(row["speedup"], row["suspect_time"], row["deciding"]) for row in rows_of(study)] == [
        ("1.5", "", "true"),
        ("", "faster than memory allows", "false"),
    ]


def test_fast_p_is_shown_where_speed_was_measured(tmp_path):
    timing = Timing(device="H200", probe=Probe(sizes={}), baseline="gold", baseline_ms=3, candidate_ms=2)
    played = {"softmax": [[made_round(1, "pass", timing=timing)], ["fail", "fail"]]}
    study = read_run(made_runs.comparison(tmp_path, {"one": played}, hardware="H200"))
    assert table(study, "Cost and speed")[0]["fast_1"].startswith("50.0 [")


def test_what_is_no_run_is_named(tmp_path):
    def refusal(path):
        with pytest.raises(UsageError) as raised:
            read_run(path)
        return str(raised.value)

    run = made_runs.loop(tmp_path / "run", ["pass"])
    assert refusal(tmp_path / "absent").endswith("does not exist")
    assert "is a file" in refusal(run / "job.json")
    assert refusal(tmp_path).endswith(f"such as {run}")
    assert "has no job.json" in refusal(run / "round-01")
    (run / "round-01/round.json").write_text('{"schema_version": 2}')
    assert refusal(run).endswith("round.json was written by another version of kgen-guard")
    for text, cause in (("{", "not JSON"), ("[]", "another command"), ('{"kind": []}', "another"), ("{}", "damaged")):
        (run / "job.json").write_text(text)
        assert cause in refusal(run)


def test_bad_formats_and_places_are_refused(tmp_path):
    assert choose_formats(["CSV, markdown", "csv"]) == ["csv", "md"]
    with pytest.raises(UsageError, match="unknown format 'pdf'"):
        choose_formats(["pdf"])
    study = read_run(made_runs.loop(tmp_path, ["pass"]))
    with pytest.raises(UsageError, match="as a folder"):
        write(study, tmp_path / "job.json", "html")
    with pytest.raises(UsageError, match="holds a round"):
        write(study, tmp_path / "round-01", "json")


def test_the_command_needs_no_torch(tmp_path):
    run = made_runs.two_models(tmp_path / "run")
    without = "import sys; sys.modules.update(torch=None, triton=None, openai=None, anthropic=None)"
    command = [sys.executable, "-c", f"{without}; from kgen_guard.cli import main; main()", "report", run]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == f"{run / 'report.html'}\n"
    assert "Scripted models" in done.stderr


def test_the_command_prints_json_alone(cli, tmp_path):
    run = made_runs.two_models(tmp_path / "run")
    done = cli("report", run, "--json", "--format", "all", "--out", "a/b")
    assert done.returncode == 0
    assert Study.model_validate_json(done.stdout) == read_run(run)
    assert sorted(file.suffix for file in (tmp_path / "a/b").iterdir()) == [".csv", ".html", ".json", ".md", ".xml"]
    assert not list(run.glob("report.*"))


@pytest.fixture(scope="module", params=["loop", "audit", "compare"])
def hostile(request, tmp_path_factory):
    return read_run(made_runs.hostile(tmp_path_factory.mktemp("hostile"), request.param))


def test_no_output_holds_a_control_character(hostile):
    for name, text in every_output(hostile).items():
        assert "planted" in text, name
        assert not ACTIVE.search(text), name


def test_json_keeps_text_exact(hostile):
    text = as_json(hostile)
    assert text.isascii() and "<" not in text
    assert json.loads(text)["attempts"][0]["entries"][0]["findings"][0]["message"] == HOSTILE


def test_json_is_strict_about_nan(tmp_path):
    odd = report(finding(expected=1.0, observed=float("nan")), loose=LooseResult(passed=False, max_abs_error=1e999))
    text = as_json(read_run(made_runs.audit(tmp_path, {"a": odd})))
    assert json.loads(text, parse_constant=pytest.fail)["attempts"][0]["entries"][0]["findings"][0]["observed"] == "NaN"


@pytest.mark.parametrize("delimiter", ",;\t")
def test_csv_holds_no_formula(hostile, delimiter):
    rows = list(csv.reader(io.StringIO(as_csv(hostile)), delimiter=delimiter))
    assert len(rows) == 3
    assert not [cell for row in rows for cell in row if cell.lstrip().startswith(tuple("=+-@"))]
    assert rows_of(hostile)[0]["message"].startswith("'=1+1;'@SUM(A1) </script>")


@pytest.mark.parametrize("text", ["=A1", "+1", "-1+2", "@A1", "\t=A1", "\r\n=A1", " =A1", "\uff1dA1"])
def test_each_start_of_a_formula_is_quoted(text):
    assert escaping.cell(text) == f"'{text.strip()}"


def test_markdown_holds_no_markup_but_its_own(hostile):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text := as_markdown(hostile))
    inline = [child for token in tokens for child in token.children or ()]
    assert not {token.type for token in tokens} & {"html_block", "code_block", "fence"}
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    assert any(escaping.line(HOSTILE) in child.content for child in inline)
    assert "www." not in text


def test_xml_is_well_formed_and_holds_no_foreign_element(hostile):
    root = ElementTree.fromstring(as_junit(hostile).encode())
    own = {"testsuites", "testsuite", "properties", "property", "testcase", "failure", "error"}
    assert {element.tag for element in root.iter()} <= own
    assert root.find(".//failure").get("message") == escaping.line(HOSTILE)
    pictures = drawn(hostile)
    assert pictures
    for svg in pictures.values():
        tags = {element.tag.removeprefix(SVG) for element in svg.iter()}
        assert tags <= {"svg", "title", "desc", "text", "polyline", "rect", "circle"}
