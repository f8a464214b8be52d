"""An agent on Anthropic's Messages API, at that provider's prices: python tools_anthropic.py MODEL"""

import sys

import anthropic

import kgen_guard

client, tools = anthropic.Anthropic(), kgen_guard.Tools("softmax")
messages = [{"role": "user", "content": "Write a Triton softmax, and repair it until it passes."}]
for _ in range(10):
    reply = client.messages.create(
        model=sys.argv[1], max_tokens=8000, messages=messages, tools=tools.definitions("anthropic")
    )
    answers = []
    for call in (block for block in reply.content if block.type == "tool_use"):
        result = tools.call(call.name, call.input)
        print(call.name, result.report.verdict if result.report else "")
        answers.append(
            {"type": "tool_result", "tool_use_id": call.id, "content": result.text, "is_error": result.is_error}
        )
    if not answers:
        break
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": answers}]
