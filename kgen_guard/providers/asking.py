"""Get one reply from any model: retry, time it, count its tokens, and redact keys from it."""

import time
from collections.abc import Callable

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential_jitter

from kgen_guard.core.text import one_line
from kgen_guard.providers.base import Model, ProviderError, Reply, Request
from kgen_guard.providers.keys import redact

ATTEMPTS = 6
LONGEST_WAIT = 300.0
_backoff = wait_exponential_jitter(max=30)


def ask(
    model: Model,
    request: Request,
    on_retry: Callable[[str], None] | None = None,
    before_each: Callable[[], None] = lambda: None,
) -> Reply:
    """Return the model's reply, or raise a ProviderError whose one-line message holds no key."""

    def redacted(error: BaseException) -> str:
        return one_line(redact(str(error), model.secrets), 500)

    def give_up(state: RetryCallState) -> bool:
        longest = min(LONGEST_WAIT, request.deadline - time.monotonic())
        return state.attempt_number >= ATTEMPTS or state.upcoming_sleep > longest

    def announce(state: RetryCallState) -> None:
        if on_retry:
            on_retry(f"{redacted(_error(state))}; trying again in {state.upcoming_sleep:.0f} s")

    retrying = Retrying(
        retry=retry_if_exception(lambda error: isinstance(error, ProviderError) and error.transient),
        wait=lambda state: _error(state).retry_after or _backoff(state),
        stop=give_up,
        before=lambda _: before_each(),
        before_sleep=announce,
        sleep=_sleep,
        reraise=True,
    )
    started = time.monotonic()
    try:
        reply = retrying(model.answer, request)
    except ProviderError as error:
        if time.monotonic() < request.deadline:
            wait = f"; it asks for a wait of {error.retry_after:.0f} s" if error.retry_after else ""
            raise ProviderError(redacted(error) + wait) from None
        reply = Reply(text="", finish="timed_out")
    changes: dict[str, object] = {"text": redact(reply.text, model.secrets), "seconds": time.monotonic() - started}
    if not reply.input_tokens and not reply.output_tokens:
        changes |= {
            "input_tokens": len(request.prompt) // 4,
            "output_tokens": len(reply.text) // 4,
            "tokens_estimated": True,
        }
    return reply.model_copy(update=changes)


def _error(state: RetryCallState) -> ProviderError:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, ProviderError)
    return error


def _sleep(seconds: float) -> None:
    time.sleep(seconds)
