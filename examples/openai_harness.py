"""A harness on the stock `openai` client, trained through the gateway's endpoint.

headrace train calculator --env.count 0 --local.http_port 8000
python examples/openai_harness.py http://127.0.0.1:8000
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import openai

from headrace.agent_client import sessions
from headrace.agents import ToolError
from headrace.agents.calculator import calculator

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
TOOLS = [{"type": "function", "function": {"name": "calculator", "parameters": PARAMETERS}}]


def solve(client: openai.OpenAI, question: str) -> str:
    """The harness. Nothing in it knows of training."""
    messages = [{"role": "user", "content": question}]
    for _ in range(4):
        message = client.chat.completions.create(model="any", messages=messages, tools=TOOLS).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            try:
                result = calculator(str(json.loads(call.function.arguments).get("expression")))
            except ToolError as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ""


def work(client: openai.OpenAI) -> None:
    for session in sessions(sys.argv[1], patience=10):
        try:
            answer = solve(
                client.with_options(base_url=session.base_url, api_key=session.api_key), session.task["prompt"]
            )
        except openai.BadRequestError:  # it ran out of context or turns
            answer = ""
        except openai.APIError as error:
            session.fail(type(error).__name__)
            continue
        right = answer.split()[-1:] == [session.task["answer"]]
        session.reward(right, success=right)


with ThreadPoolExecutor(32) as threads:
    list(threads.map(work, [openai.OpenAI(api_key="unused")] * 32))
