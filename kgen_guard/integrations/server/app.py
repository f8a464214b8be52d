"""The application: our own route, KernelGYM's beside it, and the guard before both."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Literal

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict
from starlette.exceptions import HTTPException

from kgen_guard.core.candidate import Candidate
from kgen_guard.core.errors import UsageError
from kgen_guard.core.records import Record, Report, Timing, Verdict
from kgen_guard.core.settings import Settings
from kgen_guard.integrations import tools
from kgen_guard.integrations.allowlist import OpAllowlist
from kgen_guard.integrations.server import kernelgym
from kgen_guard.integrations.server.admission import AdmissionQueue, source_text
from kgen_guard.integrations.server.guard import Guard, refusal
from kgen_guard.ops.loaders import OpRef
from kgen_guard.pool.api import Pool
from kgen_guard.verifier.options import resolve

_SHUTDOWN_SECONDS = 3


class OpRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    op: str | None = None
    problem: str | None = None
    shapes: str = ""

    def op_ref(self, allowlist: OpAllowlist) -> OpRef:
        if self.op is not None and self.problem is None:
            return allowlist.pick(self.op)
        if self.problem is not None and self.op is None:
            op = OpRef.of_problem(source_text(self.problem, "problem"))
            return replace(op, shapes=source_text(self.shapes, "list of shapes"))
        raise UsageError("give either `op`, the name of an op, or `problem`, a KernelBench problem's source")


class VerifyRequest(OpRequest):
    source: str
    reply: bool = False
    seed: int | None = None
    timed: bool = False
    fail_fast: bool | None = None
    small_first: bool = False
    explain: bool | None = None
    checks: str | None = None
    allow: list[str] | None = None
    waive: list[str] | None = None
    against: str | None = None
    profiled: bool = False


class Description(Record):
    schema_version: Literal[1] = 1
    text: str


class VerifyResponse(Record):
    schema_version: Literal[1] = 1
    verdict: Verdict
    feedback: str
    report: Report
    speedup: float
    timing: Timing | None
    untimed: str | None


def make_app(pool: Pool, allowlist: OpAllowlist, queue: int, token: str | None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with pool:
            yield

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    admission = AdmissionQueue(pool, queue)
    app.add_middleware(Guard, token=token)
    app.include_router(kernelgym.routes(admission, allowlist.names))

    @app.post("/verify")
    async def verify(request: Request, asked: VerifyRequest) -> Response:
        op = asked.op_ref(allowlist)
        passed_on = {"seed", "timed", "profiled", "fail_fast", "small_first", "explain"}
        options = asked.model_dump(include=passed_on, exclude_none=True)
        if strictness := asked.model_dump(include={"checks", "allow", "waive"}, exclude_none=True):
            _refuse_loosening(resolve(**pool.settings.options() | strictness), pool.settings)
            options |= strictness
        if asked.against is not None:
            options["against"] = Candidate(source_text(asked.against, "kernel to time against"))
        candidate = Candidate(source_text(asked.source, "source"), is_reply=asked.reply)
        task = {"candidate": candidate, "op": op, **options}
        (result,) = await admission.evaluate(request, [task])
        if isinstance(result, UsageError):
            raise result
        report = result.report
        answer = VerifyResponse(
            verdict=report.verdict,
            feedback=report.feedback(result.candidate.source),
            report=report,
            speedup=report.speedup,
            timing=report.timing,
            untimed=report.untimed,
        )
        return Response(answer.model_dump_json(), media_type="application/json")

    @app.post("/describe")
    async def describe(asked: OpRequest) -> Description:
        return Description(text=await asyncio.wrap_future(pool.run(tools.describe, asked.op_ref(allowlist))))

    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Response:
        return refusal(error.status_code, error.detail, error.headers)

    @app.exception_handler(UsageError)
    async def unusable(_: Request, error: UsageError) -> Response:
        return refusal(422, str(error))

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:5])
        return refusal(422, "; ".join(faults))

    return app


def _refuse_loosening(asked: Settings, own: Settings) -> None:
    """Let a request be stricter than the server, but never more lenient."""
    if own.checks == "loose":
        return
    flags = [f"--waive {gate}" for gate in asked.waive if gate not in own.waive]
    if asked.checks == "loose" or (asked.checks == "task" and not asked.allowed <= own.allowed):
        flags.append(f"--checks {asked.checks}")
    else:
        flags += [f"--allow {word}" for word in sorted(asked.allowed - own.allowed)]
    if flags:
        raise UsageError(f"no request can loosen the server's checks: start `kgen-guard serve` with {' '.join(flags)}")


def run(app: FastAPI, listener: socket.socket) -> None:
    """Serve until SIGINT or SIGTERM."""
    config = uvicorn.Config(
        app, ws="none", proxy_headers=False, log_level="warning", timeout_graceful_shutdown=_SHUTDOWN_SECONDS
    )
    uvicorn.Server(config).run([listener])
