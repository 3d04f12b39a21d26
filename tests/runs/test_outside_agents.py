"""Text environments and agent harnesses that call in from outside."""

import json
import queue
import subprocess
import sys
import urllib.error
import urllib.request
from itertools import islice

import grpc
import openai
import pytest
from harness import ROOT, assert_balanced, summary, until

from headrace import client, rpc
from headrace.agent_client import play, sessions
from headrace.errors import HeadraceError, InputError
from headrace.v1 import chat_pb2 as pb
from headrace.v1.play_pb2 import DescribeRequest, Open, PlayRequest
from headrace.v1.play_pb2_grpc import PlayServiceStub

TOKEN = "open-sesame"
TOOLS = [{"type": "function", "function": {"name": "calculator", "parameters": {"type": "object"}}}]


def outside_run(processes, run, preset, *flags, **options):
    launcher = processes.start("train", preset, "--env.count", 0, "--run-dir", run, *flags, **options)
    url = until(lambda: (run / "endpoint").exists() and (run / "endpoint").read_text().strip())
    return launcher, (run / "gateway").read_text().strip(), url


@pytest.mark.slow
def test_the_text_environment_example_trains_a_run_without_jax(processes, tmp_path):
    launcher, address, _ = outside_run(
        processes, tmp_path, "slow-tools", "--stop.mean_return", 3, "--stop.updates", 400
    )
    command = [sys.executable, "-X", "importtime", ROOT / "examples" / "outside_text_environment.py", address]
    played = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {"jax", "pydantic", "redis"} & set(played.stderr.split())
    assert launcher.wait(60) == 0
    assert summary(tmp_path)["stop_reason"] == "mean_return"
    assert summary(tmp_path)["episodes"] <= int(played.stdout.split()[0])


@pytest.mark.slow
def test_the_openai_example_trains_a_run_with_exact_tokens(processes, tmp_path):
    flags = "--stop.updates", 3, "--algorithm.groups", 4, "--algorithm.max_staleness", 0
    launcher, _, url = outside_run(processes, tmp_path, "calculator", *flags)
    subprocess.run([sys.executable, ROOT / "examples" / "openai_harness.py", url], check=True)
    assert launcher.wait(60) == 0
    done, text = summary(tmp_path), "".join(path.read_text() for path in (tmp_path / "transcripts").iterdir())
    assert_balanced(done["ledger"])
    assert (done["episodes"], done["unscored_by_cause"]) == (3 * 4 * 8, {})
    assert done["env_steps"] > 1.5 * done["episodes"]
    assert "rewritten" not in text
    for line in (tmp_path / "metrics.jsonl").read_text().splitlines():
        assert (json.loads(line)["log_prob_gap"] or 0) < 1e-4


@pytest.fixture(scope="module")
def run(shared_processes):
    flags = "--stop.seconds", 900, "--algorithm.groups", 64, "--env.step_timeout", 5
    folder, token = shared_processes.folder / "run", {"HEADRACE_TOKEN": TOKEN}
    return outside_run(shared_processes, folder, "calculator", *flags, env=token)[1:]


@pytest.fixture
def opened(run):
    held = []

    def open_sessions(count):
        held.extend(new := list(islice(sessions(run[1], token=TOKEN), count)))
        return [(session, openai.OpenAI(base_url=session.base_url, api_key=session.api_key)) for session in new]

    yield open_sessions
    for session in held:
        session.reward(0)


def test_the_members_of_a_group_get_the_same_task(opened):
    tasks = {}
    for session, _ in opened(20):
        tasks.setdefault(session.group, []).append(session.task["prompt"])
    assert max(map(len, tasks.values())) == 8
    assert len({prompt for prompts in tasks.values() for prompt in prompts}) == len(tasks)


def test_the_openai_client_streams_text_and_tool_calls(opened):
    reasons, pieces = set(), 0
    for session, api in opened(40):
        messages = [{"role": "user", "content": [{"type": "text", "text": session.task["prompt"]}]}]
        with api.chat.completions.stream(
            model="m", messages=messages, tools=TOOLS, stream_options={"include_usage": True}
        ) as stream:
            pieces += sum(event.type == "content.delta" for event in stream)
            whole = stream.get_final_completion()
        (choice,) = whole.choices
        reasons.add(choice.finish_reason)
        assert whole.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens > 10
        if choice.finish_reason == "tool_calls":
            assert json.loads(choice.message.tool_calls[0].function.arguments).keys() == {"expression"}
    assert {"stop", "tool_calls"} <= reasons
    assert pieces > 0


def test_limits_and_bad_requests_come_back_as_openai_errors(opened):
    ((session, api),) = opened(1)
    asked = {"model": "m", "messages": [{"role": "user", "content": "What is 1 plus 2?"}]}
    assert [model.id for model in api.models.list()] == ["headrace:calculator"]
    short = api.chat.completions.create(
        **asked, max_completion_tokens=1, temperature=0, tool_choice="required", stop=""
    )
    assert (short.choices[0].finish_reason, short.usage.completion_tokens) == ("length", 1)
    for change, named in [
        ({"n": 2}, "n: "),
        ({"messages": [{"role": "wizard", "content": ""}]}, "role must be"),
        ({"messages": [{"role": "user", "content": "1" * 500}], "stream": True}, "context_tokens"),
    ]:
        with pytest.raises(openai.BadRequestError, match=named) as refusal:
            api.chat.completions.create(**asked | change)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        api.with_options(api_key="guess").chat.completions.create(**asked)
    with pytest.raises(openai.PermissionDeniedError):
        api.chat.completions.create(**asked, extra_headers={"Origin": "http://localhost"})
    with pytest.raises(HeadraceError, match="finite"):
        session.reward(float("nan"))
    with pytest.raises(urllib.error.HTTPError, match="400"):
        urllib.request.urlopen(
            urllib.request.Request(session.reward_url, b"[" * 10**5, {"Authorization": f"Bearer {TOKEN}"})
        )


def test_a_session_takes_one_reward(run):
    session = next(sessions(run[1], token=TOKEN))
    session.fail("the harness crashed")
    with pytest.raises(HeadraceError, match="no such session"):
        session.reward(1)


def play_raw(run, *requests):
    """The responses, for as long as the caller reads them."""
    sending = queue.SimpleQueue()
    for request in requests:
        sending.put(request)
    with grpc.insecure_channel(run[0]) as channel:
        stub, metadata = PlayServiceStub(channel), rpc.credentials(TOKEN)
        assert stub.Describe(DescribeRequest(), metadata=metadata, wait_for_ready=True).chat.group_size == 8
        try:
            for response in stub.Play(iter(sending.get, None), metadata=metadata, timeout=60):
                yield response.chat, sending.put
        finally:
            sending.put(None)


def test_a_silent_episode_is_cancelled_but_its_turns_are_still_answered(run):
    responses = play_raw(run, PlayRequest(chat=pb.ChatRequest(wanted=1, hosted=True)))
    (start,) = next(responses)[0].starts
    assert json.loads(start.task)["prompt"].startswith("What is")
    response, send = next(responses)
    assert response.cancels[0].episode == start.episode
    send(PlayRequest(chat=pb.ChatRequest(turns=[pb.Turn(episode=start.episode, messages=[pb.Message(role="user")])])))
    assert next(responses)[0].replies[0].reply_tokens > 0


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        (PlayRequest(open=Open(slots=1)), "this run trains a language model"),
        (PlayRequest(chat=pb.ChatRequest(wanted=10**6)), "65,536"),
        (PlayRequest(chat=pb.ChatRequest(turns=[pb.Turn(episode=1)] * 2)), "one turn at a time"),
    ],
)
def test_a_stream_that_breaks_the_protocol_is_refused_with_the_cause(run, request_, named):
    with pytest.raises(grpc.RpcError) as refusal:
        list(play_raw(run, request_))
    assert (refusal.value.code(), named in refusal.value.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True)


def test_a_client_whose_environment_never_works_is_told_why(run):
    with pytest.raises(HeadraceError, match=r"first 64 episodes failed.*KeyError: 'level'"):
        play(lambda task: task["level"], run[0], token=TOKEN)


def test_the_control_client_is_told_what_to_use(run):
    with pytest.raises(InputError, match="agent_client"):
        client.play("CartPole-v1", run[0], token=TOKEN)
