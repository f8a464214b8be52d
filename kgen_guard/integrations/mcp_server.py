"""The tools, served over the Model Context Protocol."""

import asyncio
import itertools
from typing import Any

from mcp import types
from mcp.server import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from kgen_guard import __version__
from kgen_guard.integrations.tools import ToolResult, Tools

_PROGRESS_SECONDS = 1.0


def make_server(tools: Tools) -> Server[Any]:
    async def list_tools(context: ServerRequestContext[Any], _: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[types.Tool(**tool) for tool in tools.definitions("anthropic")])

    async def call_tool(context: ServerRequestContext[Any], call: types.CallToolRequestParams) -> types.CallToolResult:
        stage = "waiting for a worker"

        def note(check: str, done: int, total: int) -> None:
            nonlocal stage
            stage = f"{check}: {done} of {total} probes"

        result = asyncio.ensure_future(tools.call_async(call.name, call.arguments or {}, progress=note))
        try:
            # Clients give up on a call that stays silent.
            for beat in itertools.count(1):
                if (await asyncio.wait([result], timeout=_PROGRESS_SECONDS))[0]:
                    break
                await context.session.report_progress(beat, message=stage)
        finally:
            result.cancel()
        return _as_mcp(result.result())

    return Server("kgen-guard", version=__version__, on_list_tools=list_tools, on_call_tool=call_tool)


async def serve_stdio(tools: Tools) -> None:
    server = make_server(tools)
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


def _as_mcp(result: ToolResult) -> types.CallToolResult:
    """Convert a result. Some clients show the model only the structured part, so that repeats the text."""
    summary = None
    if result.report is not None:
        summary = result.report.model_dump(include={"schema_version", "verdict", "candidate_sha256"})
        summary.update(speedup=result.timing.trusted_speedup if result.timing else None, text=result.text)
    content: list[types.ContentBlock] = [types.TextContent(type="text", text=result.text)]
    return types.CallToolResult(content=content, structured_content=summary, is_error=result.is_error)
