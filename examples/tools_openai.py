"""An agent on OpenAI's Responses API, at that provider's prices: python tools_openai.py MODEL"""

import sys

import openai

import kgen_guard

client, tools = openai.OpenAI(), kgen_guard.Tools("softmax")
items = [{"role": "user", "content": "Write a Triton softmax, and repair it until it passes."}]
for _ in range(10):
    reply = client.responses.create(model=sys.argv[1], input=items, tools=tools.definitions("openai-responses"))
    answers = []
    for call in (item for item in reply.output if item.type == "function_call"):
        result = tools.call(call.name, call.arguments)
        print(call.name, result.report.verdict if result.report else "")
        answers.append({"type": "function_call_output", "call_id": call.call_id, "output": result.text})
    if not answers:
        break
    items += [*reply.output, *answers]
