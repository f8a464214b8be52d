"""OpenAI through its Responses API, and compatible servers through Chat Completions."""

import json
from collections.abc import Iterable
from typing import Any

import openai
from openai.types.chat import ChatCompletionChunk

from kgen_guard.providers.base import Finish, ProviderError, Reply, Request
from kgen_guard.providers.hosted import SILENCE_SECONDS, HostedModel

_FINISHES: dict[str, Finish] = {"length": "truncated", "content_filter": "refused"}
_TRANSIENT_CODES = (None, "server_error", "rate_limit_exceeded")


class OpenAIModel(HostedModel):
    takes_temperature = True

    def answer(self, request: Request) -> Reply:
        headers: dict[str, Any] = self.headers(openai.omit)
        try:
            with openai.OpenAI(
                api_key=self.endpoint.key,
                base_url=self.endpoint.url,
                default_headers=headers,
                max_retries=0,
                timeout=request.seconds_left(SILENCE_SECONDS),
            ) as client:
                return self._respond(client, request) if self.endpoint.official else self._chat(client, request)
        except (openai.OpenAIError, json.JSONDecodeError) as error:
            raise self.failure(error) from None

    def _respond(self, client: openai.OpenAI, request: Request) -> Reply:
        with client.responses.create(
            model=self.model,
            input=request.prompt,
            max_output_tokens=request.reply_tokens or openai.omit,
            temperature=openai.omit if request.temperature is None else request.temperature,
            store=False,
            stream=True,
        ) as stream:
            for event in stream:
                if event.type == "error":
                    raise ProviderError(event.message, transient=event.code in _TRANSIENT_CODES)
                if event.type == "response.failed" and (error := event.response.error):
                    raise ProviderError(error.message, transient=error.code in _TRANSIENT_CODES)
                if event.type == "response.completed" or event.type == "response.incomplete":
                    return _reply_of(event.response)
                request.seconds_left()
        raise self.cut_short(stream.response.headers.get("content-type", ""))

    def _chat(self, client: openai.OpenAI, request: Request, limit: str = "max_tokens") -> Reply:
        """Ask with `max_tokens` first. A server that needs its newer name says so; one that lacks it stays silent."""
        try:
            stream = client.chat.completions.create(
                model=self.model,
                messages=[{"role": "user", "content": request.prompt}],
                stream=True,
                temperature=openai.omit if request.temperature is None else request.temperature,
                stream_options={"include_usage": True},
                extra_body={limit: request.reply_tokens} if request.reply_tokens else None,
            )
        except openai.BadRequestError as error:
            if limit == "max_tokens" and "max_completion_tokens" in error.message:
                return self._chat(client, request, "max_completion_tokens")
            raise
        with stream:
            content_type = stream.response.headers.get("content-type", "")
            chunks = _as_chunks(stream.response.read()) if "application/json" in content_type else stream
            reply = _assemble(chunks, request)
        if reply is None:
            raise self.cut_short(content_type)
        return reply


def _reply_of(response: openai.types.responses.Response) -> Reply:
    parts = [part for item in response.output if item.type == "message" for part in item.content]
    refusal = "".join(part.refusal for part in parts if part.type == "refusal")
    finish: Finish = "refused" if refusal else "complete"
    if response.status == "incomplete":
        reason = response.incomplete_details.reason if response.incomplete_details else None
        finish = _FINISHES.get(reason or "", "truncated")
    return Reply(
        text=response.output_text + refusal,
        finish=finish,
        input_tokens=response.usage.input_tokens if response.usage else 0,
        output_tokens=response.usage.output_tokens if response.usage else 0,
    )


def _as_chunks(body: bytes) -> list[ChatCompletionChunk]:
    """Return the whole completion from a server that ignores `stream`, as one chunk."""
    try:
        completion = json.loads(body)
        choice = completion["choices"][0]
        choices = [{"delta": choice["message"], "finish_reason": choice.get("finish_reason") or "stop"}]
    except (LookupError, TypeError, ValueError):
        return []
    return [ChatCompletionChunk.construct(choices=choices, usage=completion.get("usage"))]


def _assemble(chunks: Iterable[ChatCompletionChunk], request: Request) -> Reply | None:
    """Return the reply, or None if the chunks end before it does."""
    text, refusal, reason, usage = [], [], None, None
    for chunk in chunks:
        usage = chunk.usage or usage
        for choice in chunk.choices or ():
            reason = choice.finish_reason or reason
            if choice.delta:
                text.append(choice.delta.content or "")
                refusal.append(choice.delta.refusal or "")
        if reason is None:
            request.seconds_left()
    if reason is None:
        return None
    if str(reason) in ("error", "abort"):
        raise ProviderError(f"the server ended the reply with {reason!r}", transient=True)
    return Reply(
        text="".join(text + refusal),
        finish="refused" if any(refusal) else _FINISHES.get(reason, "complete"),
        input_tokens=getattr(usage, "prompt_tokens", None) or 0,
        output_tokens=getattr(usage, "completion_tokens", None) or 0,
    )
