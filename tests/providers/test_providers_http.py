"""Both official SDKs, over real HTTP on loopback."""

import socket
import time
from email.utils import formatdate

import pytest

from kgen_guard.core.errors import UsageError
from kgen_guard.providers import ProviderError, Request, ask, asking, default_model, resolve_model
from kgen_guard.providers.keys import Endpoint, find_endpoint
from kgen_guard.providers.openai_api import OpenAIModel
from support.model_server import INPUT_TOKENS, OUTPUT_TOKENS, Plain, Stream, error, serve

KEY = "sk-test-0123456789abcdef"
PROMPT = Request("write a kernel")


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with serve(monkeypatch) as running:
        yield running


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    asked = []
    monkeypatch.setattr(asking, "_sleep", asked.append)
    return asked


@pytest.fixture(params=["chat", "responses", "messages"])
def model(request, server, monkeypatch):
    provider = "anthropic" if request.param == "messages" else "openai"
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", KEY)
    if request.param == "responses":
        return OpenAIModel("openai", "m", Endpoint(f"{server.url}/v1", KEY, "OPENAI_API_KEY", official=True))
    return resolve_model(f"{provider}:m", "softmax")


@pytest.mark.parametrize("finish", ["complete", "truncated", "refused"])
def test_a_reply_carries_its_text_finish_and_tokens(server, model, finish):
    server.plan = [Stream("some text", finish)]
    reply = ask(model, PROMPT)
    assert (reply.text, reply.finish) == ("some text", finish)
    assert (reply.input_tokens, reply.output_tokens, reply.tokens_estimated) == (
        INPUT_TOKENS,
        OUTPUT_TOKENS,
        False,
    )
    (seen,) = server.seen
    assert KEY in str(seen.headers) and PROMPT.prompt in str(seen.body)
    assert not seen.body.keys() & {"temperature", "top_p"}
    assert seen.body.get("store") is (False if seen.path.endswith("responses") else None)


def test_the_reply_limit_is_sent(server, model):
    server.plan = [Stream("x")]
    ask(model, Request("p", reply_tokens=321))
    (seen,) = server.seen
    assert seen.body["max_output_tokens" if seen.path.endswith("responses") else "max_tokens"] == 321


def test_rate_limits_are_waited_out_as_the_server_asks(server, model, waits):
    server.plan = [
        error(429, retry_after="7"),
        error(429, retry_after_ms="250", retry_after="1"),
        Stream("ok"),
    ]
    notes = []
    assert ask(model, PROMPT, notes.append).text == "ok"
    assert waits == [7, 0.25]
    assert "HTTP 429" in notes[0] and "7 s" in notes[0]


@pytest.mark.parametrize("hint", ["86400", formatdate(4e9, usegmt=True)])
def test_a_very_long_wait_is_reported_and_not_sat_out(server, model, waits, hint):
    server.plan = [error(429, retry_after=hint)]
    with pytest.raises(ProviderError, match="asks for a wait"):
        ask(model, PROMPT)
    assert waits == []


def test_server_errors_are_retried_by_us_alone_and_then_given_up(server, model, waits):
    server.plan = [error(status, retry_after="soon") for status in (500, 502, 529, 408, 409, 503, 500)]
    with pytest.raises(ProviderError, match="HTTP 503"):
        ask(model, PROMPT)
    assert len(server.seen) == asking.ATTEMPTS == len(waits) + 1
    assert waits == sorted(waits)


@pytest.mark.parametrize("end", ["cut", "dropped", "error"])
def test_a_broken_stream_is_asked_again_and_none_of_it_is_kept(server, model, end):
    server.plan = [Stream("half a kernel", end), Stream("whole")]
    assert ask(model, PROMPT).text == "whole"


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (error(401, f"Incorrect key: {KEY[:12]}***"), r"rejected the key \(HTTP 401\): check \w+_API_KEY$"),
        (error(403, f"{KEY} may not\x1b[2J\ndo that"), r"REDACTED may not\\x1b\[2J do that"),
        (error(404, "no such model"), "HTTP 404 .* no such model"),
        (error(429, "top up", code="insufficient_quota"), "top up"),
        (Plain(200, "<html>hello</html>", {"content-type": "text/html"}), "check the base URL"),
        (Plain(200, {"unexpected": 1}), "check the base URL"),
    ],
)
def test_what_cannot_get_better_is_not_retried(server, model, response, expected):
    server.plan = [response]
    with pytest.raises(ProviderError, match=expected) as raised:
        ask(model, PROMPT)
    assert len(server.seen) == 1
    assert KEY[:12] not in str(raised.value)


def test_a_stalled_stream_ends_at_the_deadline(server, model):
    server.plan = [Stream("half", "stalled")]
    assert ask(model, Request("p", deadline=time.monotonic() + 0.3)).finish == "timed_out"


def test_a_server_that_is_down_is_named(waits):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(ProviderError, match=f"no reply from {host}"):
            ask(resolve_model("openai:m", "softmax", f"http://{host}/v1"), PROMPT)
    assert len(waits) == asking.ATTEMPTS - 1


def test_a_chat_server_that_ignores_streaming_is_understood(server):
    completion = {"choices": [{"message": {"role": "assistant", "content": "12345678"}, "finish_reason": "length"}]}
    server.plan = [Plain(200, completion)]
    reply = ask(resolve_model("qwen:7b", "softmax", f"{server.url}/v1"), PROMPT)
    assert (reply.text, reply.finish, reply.output_tokens, reply.tokens_estimated) == (
        "12345678",
        "truncated",
        2,
        True,
    )
    assert server.seen[0].body["model"] == "qwen:7b"


def test_a_chat_server_that_wants_the_newer_limit_gets_it(server):
    server.plan = [error(400, "Use 'max_completion_tokens' instead."), Stream("ok")]
    assert ask(resolve_model("openai:m", "softmax", f"{server.url}/v1"), Request("p", reply_tokens=9)).text == "ok"
    assert server.seen[1].body["max_completion_tokens"] == 9 and "max_tokens" not in server.seen[1].body


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
@pytest.mark.parametrize("own_key", [None, "key-of-that-server"])
def test_a_base_url_sees_only_its_own_key(server, monkeypatch, provider, own_key):
    for name in ("API_KEY", "ADMIN_KEY", "AUTH_TOKEN", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"{provider.upper()}_{name}", KEY)
    monkeypatch.setenv(f"{provider.upper()}_CUSTOM_HEADERS", f"X-Gateway: {KEY}\nauthorization: Bearer {KEY}")
    if own_key:
        monkeypatch.setenv("KGEN_GUARD_API_KEY", own_key)
    server.plan = [Stream("ok")]
    ask(resolve_model(f"{provider}:m", "softmax", f"{server.url}/elsewhere"), PROMPT)
    assert KEY not in str(server.seen)
    assert server.seen[0].headers["authorization"] == f"Bearer {own_key or 'none'}"


def test_a_token_in_the_url_is_neither_named_nor_echoed(server):
    model = resolve_model("openai:m", "softmax", f"{server.url}/{KEY}/v1")
    server.plan = [error(404, f"Cannot POST /{KEY}/v1")]
    with pytest.raises(ProviderError, match="Cannot POST /REDACTED/v1"):
        ask(model, PROMPT)
    assert KEY not in model.name + model.fingerprint


@pytest.mark.parametrize("url", ["localhost:8000", "http://u:{0}@{1}/v1", "http://{1}/v1?key={0}", "http://[", ""])
def test_an_unusable_url_is_refused_without_being_repeated(server, url):
    with pytest.raises(UsageError, match="--base-url") as raised:
        resolve_model("openai:m", "softmax", url.format(KEY, server.url.removeprefix("http://")))
    assert KEY not in str(raised.value)


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_a_missing_or_mangled_key_is_wrong_usage(monkeypatch, provider):
    variable = f"{provider.upper()}_API_KEY"
    with pytest.raises(UsageError, match=f"{variable} is not set"):
        resolve_model(f"{provider}:m", "softmax")
    monkeypatch.setenv(variable, f"{KEY}\n{KEY}")
    with pytest.raises(UsageError, match="copy the key again"):
        resolve_model(f"{provider}:m", "softmax")
    monkeypatch.setenv(variable, f" {KEY}\r\n")
    assert find_endpoint(provider, None).key == KEY


def test_the_default_is_the_provider_whose_key_is_set(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "")
    assert default_model()[0] == "scripted"
    for provider in ("anthropic", "openai"):
        monkeypatch.setenv(f"{provider.upper()}_API_KEY", KEY)
        name, why = default_model()
        assert name.startswith(f"{provider}:") and why == f"{provider.upper()}_API_KEY is set"
        assert resolve_model(None, "softmax").name.startswith(name)
