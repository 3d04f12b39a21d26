import re

import pytest

from headrace import InputError

LAKE = {"id": "FrozenLake-v1", "kwargs": {"is_slippery": False}}


def test_a_calculator_episode(play, script):
    ask = script(lambda chat: ("calculator", {"expression": chat[-1]["content"]}), lambda chat: chat[-1]["content"])
    ending = play(ask, env={"tools": "calculator", "reward": "number"}, agent={"system": "Be brief."})
    assert (ending.status, ending.reward, ending.success) == ("done", 1.0, True)
    assert [message["role"] for message in ask.messages] == ["system", "user", "assistant", "tool"]


def test_own_reward(play, script):
    ending = play(script("12345"), env={"reward": "toy_agents:length"})
    assert (ending.reward, ending.success) == (0.5, None)


def test_own_environment_and_agent(play, script):
    ask = script("1", "2")
    env = {"id": "toy_agents:Countdown", "kwargs": {"start": 3}}
    assert play(ask, env=env, agent={"id": "toy_agents:Counter", "kwargs": {"word": "left"}}).reward == 2
    assert ask.messages[-1]["content"] == "2 left"


def test_reasoning_gym_brings_its_verifier(in_world, script):
    async def work(world):
        task = await world.task(3, True)
        return [(await world.play(task, script(text))).success for text in (f"<answer>{task['answer']}</answer>", "?")]

    assert in_world(work, tasks={"source": "reasoning-gym:chain_sum", "kwargs": {"max_terms": 3}}) == [True, False]


def test_a_verifier_that_evaluates_answers_runs_no_code(in_world, script, tmp_path):
    async def work(world):
        task = await world.task(0)
        replies = task["answer"], f"open('{tmp_path}/ran', 'w')", "9**9**9", "9**(9**9)", "((9**99)**99)**99"
        return [(await world.play(task, script(text))).success for text in replies]

    assert in_world(work, tasks={"source": "reasoning-gym:countdown"}) == [True] + [False] * 4
    assert not (tmp_path / "ran").exists()


def test_the_example_with_tools(play, script):
    def look_up(chat):
        return "price", {"item": chat[0]["content"].split("'")[1]}

    def multiply(chat):
        return f"{int(re.search('[0-9]+', chat[0]['content'])[0]) * int(chat[-1]['content'])} cents."

    env = {"tools": "agent_with_tools:price", "reward": "agent_with_tools:reward"}
    assert play(script(look_up, multiply), env=env, tasks={"source": "agent_with_tools:order"}).success


def test_frozen_lake(play, script):
    ask = script("Down", "hmm", "not up, but down.", "right", "right", "down", "right")
    ending = play(ask, env=LAKE)
    assert (ending.status, ending.reward, ending.success) == ("done", 1.0, True)
    assert ask.messages[0]["content"].endswith("P . . .\n. H . H\n. . . H\nH . . G")
    assert "slippery" not in ask.messages[0]["content"] and "not a move" in ask.messages[4]["content"]
    assert play(script("right", "down"), env=LAKE).success is False


def test_a_random_lake_follows_the_tasks_seed(play, script):
    def first_message(number):
        ask = script("up")
        play(ask, number, env={"id": "FrozenLake-v1", "kwargs": {"map_name": "random"}}, agent={"max_turns": 1})
        return ask.messages[0]["content"]

    assert first_message(0) == first_message(0) != first_message(1)


@pytest.mark.parametrize(("name", "reward"), [("CartPole-v1", 2), ("gymnasium.envs:CliffWalking-v1", -2)])
def test_other_discrete_games(play, script, name, reward):
    assert play(script("0", "I pick 1"), env={"id": name}, agent={"max_turns": 2}).reward == reward


def test_naming_no_move_does_not_escape_the_cost_of_one(play, script):
    assert play(script("no", "idea"), env={"id": "CliffWalking-v1"}, agent={"max_turns": 2}).reward <= -2


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"env": {"id": "nowhere:Env"}}, "env.id: cannot import"),
        ({"env": {"id": "Nothing-v0"}}, "env.id: cannot make"),
        ({"env": {"id": "Pendulum-v1"}}, "env.id: .* not Discrete"),
        ({"env": {"id": "toy_agents:Counter"}}, "env.id: Counter has no method reset"),
        ({"env": {"id": "toy_agents:Countdown", "kwargs": {"end": 1}}}, "env.kwargs: .*'end'"),
        ({"env": {"id": "toy_agents:Countdown", "tools": "calculator"}}, "env.tools: "),
        ({"env": {**LAKE, "reward": "exact"}}, "env.reward does not apply"),
        ({"env": {"tools": "abacus"}}, "env.tools: 'abacus' is not one of calculator"),
        ({"env": {"tools": ["calculator", "calculator"]}}, "env.tools: two tools"),
        ({"env": {"reward": "toy_agents:Counter"}}, "env.reward: cannot call"),
        ({"agent": {"id": "clever"}}, "agent.id: "),
        ({"tasks": {"source": "missing.jsonl"}}, "tasks.source: missing.jsonl: No such file"),
        ({"tasks": {"source": "toy_agents:sums", "kwargs": {"low": 1}}}, "tasks.source: .*'low'"),
        ({"tasks": {"source": "reasoning-gym:chain_sun"}}, "tasks.source: .*chain_sum"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(in_world, sections, message):
    with pytest.raises(InputError, match=message):
        in_world(None, **sections)
