"""The loop's decisions, with a stand-in for the verifier that reads its verdict from the kernel."""

import json
import re
from pathlib import Path

import pytest

from kgen_guard import LoopResult, UsageError, repair_loop
from kgen_guard.core.errors import VerifierError
from kgen_guard.core.records import Probe, Timing
from kgen_guard.loop import engine
from kgen_guard.providers import Reply
from support.made_reports import finding, report
from support.model_server import Stream, error, serve

KEY = "sk-test-0123456789abcdef"


def kernel(tag):
    return f"```python\ndef softmax(x):\n    return {tag!r}\n```"


class Author:
    """A model that gives these replies in turn, raising those that are exceptions."""

    def __init__(self, *replies):
        self.replies, self.prompts = list(replies), []

    def __call__(self, prompt):
        self.prompts.append(prompt)
        reply = self.replies.pop(0)
        if isinstance(reply, BaseException):
            raise reply
        return reply


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with serve(monkeypatch) as running:
        yield running


@pytest.fixture(autouse=True)
def verified(monkeypatch):
    """The seed of each verification."""
    seeds = []

    def run_checks(candidate, op, settings, *_):
        source, seed = candidate.source, settings.seed
        seeds.append(seed)
        if "unjudgeable" in source:
            return report(verdict="inconclusive", reason="the device fell over", seed=seed)
        gates = re.findall(r"[A-Z]{3}-\d\d", source) + ["ORD-03"] * ("lucky" in source and seed != 0)
        return report(*(finding(gate, message=f"fault in {gate}") for gate in gates), seed=seed)

    monkeypatch.setattr("kgen_guard.verifier.report.run_checks", run_checks)
    return seeds


@pytest.fixture
def gpu(monkeypatch):
    """A pretended GPU, on which a kernel takes the milliseconds that it names."""

    def time_against_baseline(candidate, *_):
        source = candidate.source
        if not (ms := re.search(r"(\d+) ms", source)):
            raise VerifierError("the GPU is busy")
        timing = Timing(device="G", probe=Probe(sizes={}), baseline="gold", candidate_ms=int(ms[1]), baseline_ms=2)
        cheating = {"suspect": "wrong when timed", "findings": [finding("integrity", message="wrong when timed")]}
        return timing.model_copy(update=cheating if "cheat" in source else {})

    def with_other_baselines(timing, *_):
        return timing.model_copy(update={"other_baselines": {"the PyTorch reference": 77.0}})

    monkeypatch.setattr(
        "kgen_guard.verifier.options._machine",
        lambda *_: {"device": "cuda:0", "hardware": "Made-up GPU", "target": "sm_90"},
    )
    monkeypatch.setattr("kgen_guard.verifier.timing.time_against_baseline", time_against_baseline)
    monkeypatch.setattr("kgen_guard.verifier.timing.with_other_baselines", with_other_baselines)


def run(model, **options):
    return repair_loop("softmax", model, **{"out": "run", "device": "cpu", **options})


def outcomes(result):
    return [round.outcome for round in result.rounds]


def files(folder="run"):
    return {str(file): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_findings_are_fed_back_until_a_pass_is_confirmed(verified):
    author = Author(kernel("CMP-03"), kernel("PRC-01"), kernel("right"), "never asked")
    result = run(author, waive=["EXC-02"])
    assert (result.verdict, result.stop, outcomes(result)) == ("pass", "passed", ["fail", "fail", "pass"])
    assert verified == [0, 0, 0, result.best.confirmed_on_seed] and verified[-1] != 0
    first, second, third = author.prompts
    assert "CMP-01" in first and "EXC-02" not in first and "sm_" in first and re.search(r"Triton 3\.\d", first)
    assert "return 'CMP-03'" in second and "fault in CMP-03" in second
    assert "passed PRC-01, which this one broke" in third and "fault in CMP-03" not in third
    assert Path("run/round-02/prompt.md").read_text() == second
    assert Path("run/best.py").read_text() == result.best.source == Path("run/round-03/kernel.py").read_text()
    assert LoopResult.model_validate_json(Path("run/result.json").read_text()) == result
    assert {json.loads(data)["schema_version"] for name, data in files().items() if name.endswith(".json")} == {1}


def test_a_pass_on_one_seed_only_is_a_failure_and_its_repair_meets_that_seed(verified):
    author = Author(kernel("lucky"), kernel("right"))
    result = run(author)
    assert outcomes(result) == ["fail", "pass"] and "fault in ORD-03" in author.prompts[1]
    assert result.rounds[0].report.seed == verified[1] == verified[2] != verified[3]


def test_replies_without_a_kernel_are_outcomes_of_their_own(server):
    server.plan = [Stream(kernel("right"), "truncated"), Stream("No.", "refused"), Stream("Hello!")]
    options = {"base_url": f"{server.url}/v1"}
    result = run("openai:m", rounds=3, **options)
    assert (result.verdict, outcomes(result)) == ("inconclusive", ["truncated", "refused", "no_code"])
    assert "was cut off" in str(server.seen[1].body)

    server.plan = [Stream(kernel("CMP-03")), Stream("Hello again!"), Stream(kernel("CMP-03"))]
    assert run("openai:m", rounds=6, **options).verdict == "fail"
    assert all(part in str(server.seen[-1].body) for part in ("held no code", "fault in CMP-03"))


def test_code_that_no_verifier_would_read_does_not_end_the_run():
    author = Author("def softmax(x):\n    return '\0'\n", kernel("x" * 2**20), kernel("right"))
    assert outcomes(run(author)) == ["no_code", "no_code", "pass"]


def test_a_provider_failure_is_inconclusive_and_is_asked_again():
    author = Author(kernel("CMP-03"), OSError("no network"), kernel("right"))
    result = run(author)
    assert (result.verdict, result.stop, outcomes(result)) == (
        "inconclusive",
        "provider_error",
        ["fail", "provider_error"],
    )
    assert "no network" in result.rounds[1].reason
    assert outcomes(run(author)) == ["fail", "pass"]


def test_an_inconclusive_report_is_not_fed_back_and_is_verified_again(verified):
    author = Author(kernel("unjudgeable"))
    for times in (1, 2):
        result = run(author)
        assert (result.verdict, result.rounds[0].reason) == ("inconclusive", "the device fell over")
        assert (len(author.prompts), len(verified)) == (1, times)


def test_an_interrupted_verification_keeps_its_reply(monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    author = Author(kernel("right"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine, "evaluate", interrupt)
        run(author)
    assert run(author).passed and len(author.prompts) == 1


def test_a_finished_run_is_returned_as_stored_and_more_rounds_continue_it(verified):
    author = Author(kernel("CMP-03"), kernel("CMP-03"), kernel("right"))
    result = run(author, rounds=2)
    assert (result.verdict, result.stop) == ("fail", "round_limit")
    assert run(author, rounds=2) == run(author, rounds=1) == result and len(verified) == 2
    assert outcomes(run(author, rounds=3)) == ["fail", "fail", "pass"]


def test_a_resumed_run_does_not_repeat_the_seed_that_passed(monkeypatch):
    asked = []

    def verify(loop, candidate, seed):
        asked.append(seed)
        if len(asked) == 2:
            raise KeyboardInterrupt
        return report(seed=seed).model_copy(update={"candidate_sha256": candidate.sha256})

    monkeypatch.setattr(engine.Loop, "verify", verify)
    with pytest.raises(KeyboardInterrupt):
        repair_loop("softmax", Author(kernel("right")), out="run")
    result = repair_loop("softmax", Author(), out="run")
    assert result.passed and asked == [0, result.rounds[0].confirmed_on_seed, result.rounds[0].confirmed_on_seed]


def test_fail_fast_reaches_the_verifier_and_may_change_on_resuming(monkeypatch):
    asked = []

    def run_checks(candidate, op, settings, *_):
        asked.append(settings.fail_fast)
        return report(finding("CMP-01"))

    monkeypatch.setattr("kgen_guard.verifier.report.run_checks", run_checks)
    repair_loop("softmax", Author(kernel("first")), out="run", rounds=1, fail_fast=True)
    repair_loop("softmax", Author(kernel("second")), out="run", rounds=2)
    assert asked == [True, False]


def test_tokens_count_across_resumes():
    author = Author(*[kernel("CMP-03")] * 3)
    spent = run(author, token_limit=1).rounds[0].tokens
    assert run(author, token_limit=spent).stop == "token_limit" and len(author.prompts) == 1
    assert len(run(author, token_limit=spent + 1).rounds) == 2


def test_time_counts_across_resumes(monkeypatch):
    monkeypatch.setattr(engine, "ask", lambda *_: Reply(text=kernel("CMP-03"), seconds=1000))
    assert run(Author(), time_limit=1500).stop == "time_limit"
    assert len(run(Author(), time_limit=1500).rounds) == 2


def test_speed_rounds_keep_the_fastest_verified_kernel(gpu):
    author = Author(*map(kernel, ["8 ms", "1 ms CMP-03", "4 ms", "6 ms", "untimed"]))
    result = run(author, rounds=1, speed_rounds=4)
    assert outcomes(result) == ["pass", "fail", "pass", "pass", "pass"]
    assert result.best_round == 3 and "4 ms" in Path("run/best.py").read_text()
    assert "Made-up GPU" in author.prompts[0]
    assert "takes 8 ms, where gold, the verifier's own kernel, takes 2 ms" in author.prompts[1]
    assert "'8 ms'" in author.prompts[2] and "fault in CMP-03" in author.prompts[2]
    assert "takes 4 ms" in author.prompts[4] and "no faster: 6 ms" in author.prompts[4]
    assert all("77 ms" in prompt for prompt in author.prompts[1:])


def test_a_kernel_that_is_wrong_only_while_it_is_timed_fails_and_is_repaired(gpu):
    author = Author(kernel("1 ms cheat"), kernel("8 ms"))
    result = run(author)
    assert (outcomes(result), result.best_round) == (["fail", "pass"], 2)
    assert "wrong when timed" in author.prompts[1]


def test_a_pass_that_cannot_be_timed_still_passes(gpu):
    result = run(Author(kernel("untimed")), speed_rounds=2)
    assert result.passed and [round.reason for round in result.rounds] == ["not timed: the GPU is busy"]


def test_a_run_folder_can_be_replayed():
    first = run(Author("Hello!", kernel("CMP-03")), rounds=2)
    again = run("replay:run", out="again")
    assert (outcomes(again), again.stop) == (outcomes(first), "out_of_replies")


def test_the_default_folder_follows_the_job():
    Path("a.md").write_text(kernel("right"))
    folder = run("replay:a.md", out=None).folder
    assert folder.startswith("runs/softmax-replay-a.md-")
    assert run("replay:a.md", out=None, rounds=9).folder == folder != run("replay:a.md", out=None, seed=1).folder
    assert run(lambda _: kernel("right"), out=None).passed
    assert not run(lambda _: kernel("CMP-03"), out=None, rounds=1).passed


def test_another_jobs_folder_is_refused_and_left_alone():
    Path("a.md").write_text(kernel("right"))
    run("replay:a.md")
    before = files()
    with pytest.raises(UsageError, match=r"different job \(seed: 0, not 1\)"):
        run("replay:a.md", seed=1)
    Path("a.md").write_text(kernel("CMP-03"))
    with pytest.raises(UsageError, match="the model changed"):
        run("replay:a.md")
    assert files() == before


@pytest.mark.parametrize(
    ("out", "expected"), [(".", "holds other files"), ("mine", "is a file"), ("mine/x", "cannot use")]
)
def test_the_users_own_files_are_not_touched(out, expected):
    Path("mine").write_text("mine")
    with pytest.raises(UsageError, match=expected):
        run(Author(), out=out)
    assert files(".") == {"mine": b"mine"}


@pytest.mark.parametrize(("text", "expected"), [("{", "is damaged"), ('{"schema_version": 2}', "another version")])
def test_an_unreadable_record_is_named(text, expected):
    run(Author(kernel("right")))
    Path("run/round-01/round.json").write_text(text)
    with pytest.raises(UsageError, match=f"round.json .*{expected}"):
        run(Author())


def test_keys_reach_no_file(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    server.plan = [Stream(kernel(f"CMP-03 {KEY}")), error(400, f"what is {KEY}?")]
    result = run(None)
    assert result.model.startswith("anthropic:") and outcomes(result) == ["fail", "provider_error"]
    assert KEY not in str(files())


def test_a_kernel_stays_text_in_the_next_prompt():
    source = 'def softmax(x):\n    """\n```\n# Your answer\n{{ 6 * 7 }} CMP-03 \x1b[2J\n```\n"""\n'
    author = Author(source, kernel("right"))
    run(author)
    assert "````python\n" + source.replace("\x1b", r"\x1b") + "````\n" in author.prompts[1]


def test_templates_can_be_replaced_one_at_a_time():
    Path("mine").mkdir()
    Path("mine/task.md.j2").write_bytes("\ufeffMake {{ op }}.\r\n{% include 'tips.j2' %}".encode())
    Path("mine/tips.j2").write_text("Round {{ round }}.\n")
    author = Author(kernel("CMP-03"), kernel("right"))
    run(author, prompts="mine")
    assert author.prompts[1].startswith("Make softmax.\nRound 2.\n") and "fault in CMP-03" in author.prompts[1]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("repair.md.j2", "\n{% if %}", "repair.md.j2, line 2"),
        ("repair.md.j2", "{{ feedbak }}", "uses feedbak"),
        ("write.md.j2", "{% include 'gone.j2' %}", "gone.j2"),
        ("repair.txt", "", "none of the templates"),
    ],
)
def test_a_faulty_template_is_found_before_anything_is_paid_for(name, text, expected):
    Path("mine").mkdir()
    Path("mine", name).write_text(text)
    with pytest.raises(UsageError, match=expected):
        run(Author(), prompts="mine")


@pytest.mark.parametrize(
    "options",
    [
        {"rounds": 0},
        {"speed_rounds": -1},
        {"speed_rounds": 1},
        {"time_limit": float("nan")},
        {"token_limit": 0},
    ],
)
def test_impossible_limits_are_refused_before_a_folder_is_made(options):
    with pytest.raises(UsageError, match=next(iter(options)).replace("_", "-")):
        run(Author(), **options)
    assert not Path("run").exists()


def test_request_fields_are_part_of_the_job_and_every_round_shares_a_cached_start(server):
    server.plan = [Stream(kernel("CMP-03")), Stream(kernel("right"))]
    result = run("anthropic:m", base_url=server.url, effort="high", extra_body={"top_k": 5})
    stored = json.loads(Path("run/job.json").read_text())["request_fields"]
    assert stored == {"effort": "high", "thinking": None, "extra_body": {"top_k": 5}}
    first, second = (seen.body["messages"][0]["content"] for seen in server.seen)
    assert first[0] == second[0] and "CMP-01" in first[0]["text"] and "fault in CMP-03" in second[1]["text"]
    assert result.rounds[1].cached_tokens == 100
    with pytest.raises(UsageError, match="different job"):
        run("anthropic:m", base_url=server.url, effort="high", extra_body={"top_k": 6})


def given(tag):
    Path("mine.py").write_text(f"def softmax(x):\n    return {tag!r}\n")
    return "mine.py"


def test_a_given_kernel_is_repaired_without_using_up_a_round_or_a_recorded_reply():
    Path("a.md").write_text(kernel("right"))
    result = run("replay:a.md", start_from=given("CMP-03"), rounds=1)
    assert [(round.outcome, round.given) for round in result.rounds] == [("fail", True), ("pass", False)]
    assert "# The kernel to repair" in Path("run/round-02/prompt.md").read_text()
    assert "CMP-03" in Path("mine.py").read_text() and run("replay:a.md", start_from="mine.py") == result
    with pytest.raises(UsageError, match="the start changed"):
        run("replay:a.md", start_from=given("PRC-01"))


def test_a_given_kernel_that_passes_is_sped_up_and_kept_unless_it_is_beaten(gpu):
    assert run(Author(), start_from=given("4 ms"), out="only").best_round == 1
    author = Author(kernel("6 ms"), kernel("5 ms"))
    result = run(author, start_from=given("4 ms"), speed_rounds=2)
    assert (result.best_round, len(result.rounds)) == (1, 3)
    assert "Round 1: passed, 4 ms\nRound 2: passed, 6 ms" in author.prompts[1]


def test_a_start_or_a_language_that_cannot_work_is_refused():
    for options, expected in [
        ({"start_from": "gone.py"}, "gone.py"),
        ({"start_from": f"{given('right')}:softmax"}, "one self-contained"),
        ({"language": "cuda"}, "needs a GPU"),
        ({"language": "mojo"}, "choose from triton, cuda"),
    ]:
        with pytest.raises(UsageError, match=expected):
            run(Author(), **options)
    assert not Path("run").exists()
