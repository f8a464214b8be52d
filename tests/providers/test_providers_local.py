"""Programs, functions, recordings and the bundled script as models."""

import json
import shlex
import sys
import time

import psutil
import pytest

from kgen_guard.core.errors import UsageError
from kgen_guard.core.extract import extract_code
from kgen_guard.providers import ProviderError, Request, ask, resolve_model

KEY = "sk-test-0123456789abcdef"


def program(code, *arguments):
    return resolve_model("cmd:" + shlex.join([sys.executable, "-Sc", code, *arguments]), "softmax")


def replies(path):
    model = resolve_model(f"replay:{path}", "softmax")
    return [ask(model, Request("", number + 1)).text for number in range(model.replies)]


def test_a_program_reads_the_prompt_and_no_shell_reads_anything(tmp_path):
    prompt = f"é $(touch {tmp_path}/a); `touch {tmp_path}/b`\n" * 5000
    model = program("import sys; sys.stdout.buffer.write(sys.stdin.buffer.read() + sys.argv[1].encode())", "$HOME")
    assert ask(model, Request(prompt)).text == prompt + "$HOME"
    assert not list(tmp_path.iterdir())


def test_a_failing_program_is_quoted_without_keys_or_arguments(monkeypatch):
    monkeypatch.setenv("AGENT_API_KEY", KEY)
    model = program("import os, sys; sys.exit('bad key ' + os.environ['AGENT_API_KEY'])", "--key=in-the-command")
    with pytest.raises(ProviderError, match=r"exited with status 1: bad key REDACTED$"):
        ask(model, Request("p"))
    assert "in-the-command" not in model.name + model.fingerprint


def test_a_program_that_floods_is_stopped():
    with pytest.raises(ProviderError, match="printed more than"):
        ask(program("import time; print('x' * (17 << 20), flush=True); time.sleep(600)"), Request("p"))


def test_a_program_and_its_children_end_at_the_deadline(tmp_path, monkeypatch):
    pid_file = tmp_path / "pid"

    def seconds_left(request, at_most):
        if pid_file.exists() and pid_file.read_text().endswith("\n"):
            raise ProviderError("the time limit was reached")
        return at_most

    monkeypatch.setattr(Request, "seconds_left", seconds_left)
    model = resolve_model(f"cmd:sh -c 'sleep 600 & echo $! > {pid_file}; wait'", "softmax")
    assert ask(model, Request("p", deadline=time.monotonic())).finish == "timed_out"
    try:
        child = psutil.Process(int(pid_file.read_text()))
        for _ in range(600):
            if child.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        return
    child.kill()
    pytest.fail("the program's child outlived it")


def test_a_function_may_fail_or_return_anything(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    reply = ask(resolve_model(lambda prompt: f"{prompt} {KEY} \ud83d\ude00 \ud83d", "softmax"), Request("p"))
    assert json.loads(reply.model_dump_json())["text"] == "p REDACTED \U0001f600 \ufffd"
    with pytest.raises(ProviderError, match="raised ZeroDivisionError"):
        ask(resolve_model(lambda prompt: 1 / 0, "softmax"), Request("p"))
    with pytest.raises(ProviderError, match="returned NoneType"):
        ask(resolve_model(lambda prompt: None, "softmax"), Request("p"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        '"a\u2028é"\n{"text": "b"}',
        '\r\n{"reply": "a\u2028é"}\r\n\r\n"b"\r\n',
        '[\n "a\u2028é",\n {"content": "b"}\n]\n',
    ],
)
def test_recordings_load_as_people_save_them(tmp_path, text, encoding):
    file = tmp_path / "replies.jsonl"
    file.write_bytes(text.encode(encoding))
    assert replies(file) == ["a\u2028é", "b"]


def test_a_folder_is_replayed_in_counting_order(tmp_path):
    for name in ("reply10.md", "reply2.py", "reply1.txt", ".DS_Store"):
        (tmp_path / name).write_text(name)
    assert replies(tmp_path) == ["reply1.txt", "reply2.py", "reply10.md"]
    assert replies(tmp_path / "reply2.py") == ["reply2.py"]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b'"a"\n{"text": "cut of', "line 2: not valid JSON"),
        (b'"a"\n\n{"other": 1}\n', "line 3: a reply is"),
        (b'{"text": "a", "finish": "stop"}', 'line 1: "finish"'),
        (b'"a"\n"caf\xe9"', "line 2: not UTF-8"),
        (b"\n", "holds no replies"),
    ],
)
def test_a_bad_recording_is_refused_by_line(tmp_path, data, expected):
    file = tmp_path / "replies.jsonl"
    file.write_bytes(data)
    with pytest.raises(UsageError, match=expected):
        replies(file)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("gpt", "unknown model"),
        ("cmd:", "needs a program"),
        ("cmd:no-such-program-here", "no such program"),
        ("cmd:A=1 cat", "without a shell"),
        ("cmd:cat 'open", "no closing quotation"),
        ("replay:", "needs a file"),
        ("replay:no/such/file", "No such file"),
        ("scripted", "no scripted model knows my_problem"),
        (3, "string or a function"),
    ],
)
def test_an_unusable_model_is_wrong_usage(model, expected):
    with pytest.raises(UsageError, match=expected):
        resolve_model(model, "my_problem")


@pytest.mark.parametrize("op", ["gdn_backward", "softmax", "matmul"])
def test_the_script_is_labelled_and_its_kernels_come_through_whole(op):
    from kgen_guard.reference_kernels.scripted import script

    model = resolve_model("scripted", op)
    assert model.scripted and model.replies == len(script(op)) > 1
    for number, source in enumerate(script(op), 1):
        text = ask(model, Request("", number)).text
        assert "scripted" in text.splitlines()[0]
        assert extract_code(text, [op]).strip() == source.strip()
