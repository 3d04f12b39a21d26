import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import InputError
from headrace.agent_config import AgentConfig
from headrace.agents.tasks import Tasks


def tasks(source, seed=0, env=None, **more):
    source = source and str(source)
    return Tasks(AgentConfig.model_validate({"seed": seed, "env": env or {}, "tasks": {"source": source, **more}}))


def prompts(source, count, held_out=False, start=0):
    return [source.draw(number, held_out)["prompt"] for number in range(start, start + count)]


def written(path, names):
    path.write_text("".join(json.dumps({"prompt": f"p{name}", "answer": 1}) + "\n" for name in names))
    return path


@given(st.lists(st.integers(0, 30), min_size=1), st.floats(0, 0.5), st.randoms())
def test_a_file_splits_by_prompt_alone(names, share, random):
    with tempfile.TemporaryDirectory() as folder:
        one = tasks(written(Path(folder, "a.jsonl"), names), held_out=share)
        other = tasks(written(Path(folder, "b.jsonl"), random.sample(names, len(names))), seed=1, held_out=share)
    held = prompts(one, one.held_out_count, True)
    training = prompts(one, len(names) - len(held))
    assert held == prompts(other, other.held_out_count, True)
    assert training and not set(held) & set(training)
    assert bool(held) == (share > 0 and len(set(names)) > 1)
    assert sorted(held + training) == sorted(f"p{name}" for name in names)


def test_each_epoch_has_a_new_order_that_the_seed_fixes(tmp_path):
    path = written(tmp_path / "a.jsonl", range(20))
    source = tasks(path, eval_source=str(written(tmp_path / "b.jsonl", "xy")))
    first, second = prompts(source, 20), prompts(source, 20, start=20)
    assert first != second and sorted(first) == sorted(second)
    assert first == prompts(tasks(path, held_out=0), 20) != prompts(tasks(path, seed=1, held_out=0), 20)
    assert sorted(prompts(source, source.held_out_count, True)) == ["px", "py"]


def test_training_leaves_out_the_prompts_of_an_evaluation_file(tmp_path):
    path = written(tmp_path / "a.jsonl", range(4))
    source = tasks(path, eval_source=str(written(tmp_path / "b.jsonl", [1, 3, 9])))
    assert set(prompts(source, 8)) == {"p0", "p2"}
    with pytest.raises(InputError, match="none is left to train on"):
        tasks(path, eval_source=str(path))


def test_generated_prompts_fall_on_one_side_whatever_the_seed():
    one, other = (tasks("toy_agents:sums", seed, kwargs={"top": 9}, held_out=0.2) for seed in (0, 1))
    assert one.held_out_count is None
    assert not set(prompts(one, 300)) & set(prompts(other, 100, True))


def test_a_generator_with_one_prompt_has_an_empty_side():
    with pytest.raises(InputError, match="too few different"):
        tasks("toy_agents:sums", kwargs={"top": 0}).draw(0, True)


def test_without_a_source_the_sides_share_no_seed():
    source = tasks(None, env={"count": 0})
    assert list(source.draw(0)) == ["seed"]
    assert not {source.draw(n)["seed"] for n in range(99)} & {source.draw(n, True)["seed"] for n in range(99)}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'question,answer,note\n"a, b",007,x\n'),
        ("A.CSV", '\ufeff\r\n Question ;ANSWER;note;\r\n;;\r\n"a, b";007;x\r\n\r\n'),
        ("a.tsv", "problem\tanswer\tnote\na, b\t007\tx"),
        ("a.jsonl", '\ufeff\r\n{"Prompt": "a, b", "answer": "007", "note": "x"}\r\n\r\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert tasks(tmp_path / name).draw(0) | {"seed": 0} == {"seed": 0, "prompt": "a, b", "answer": "007", "note": "x"}


def test_parquet_with_chat_prompts(tmp_path):
    chat = [{"role": "system", "content": "a", "name": "n"}, {"role": "user", "content": "b"}]
    pq.write_table(pa.Table.from_pylist([{"chat": chat, "gold": 3}]), tmp_path / "a.parquet")
    task = tasks(tmp_path / "a.parquet", prompt_key="chat", answer_key="gold").draw(0)
    assert (task["prompt"], task["answer"]) == (chat, 3)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a", "answer": 1}\n\n{"prompt"', "line 3: not JSON"),
        ("a.jsonl", b'{"prompt": "a"}', "line 1: no column 'answer'"),
        ("a.jsonl", b'{"prompt": 3, "answer": 1}', "line 1: the prompt must be text"),
        ("a.jsonl", b'{"prompt": "\\ud800", "answer": 1}', "line 1: .*surrogate"),
        ("a.jsonl", b"[]", "line 1: a task must be an object"),
        ("a.csv", b'prompt,answer\n"a\nb",1\nc,2,3\n', "line 4: it has 3 cells"),
        ("a.csv", b'prompt,answer\n"a,1\nb,2\n', "line 2: .*quotes"),
        ("a.csv", b"prompt,answer\na,\n", "line 2: its 'answer' is empty"),
        ("a.csv", b"prompt,answer\na,1/2\n", "line 2: .* is not a number"),
        ("a.csv", b"prompt,answer\n\xe9,1\n", "not UTF-8"),
        ("a.csv", b"prompt,answer\n", "holds no tasks"),
        ("a.parquet", b"text", "Parquet"),
        ("a.xlsx", b"", "must end in"),
    ],
)
def test_a_bad_file_is_named_with_its_row(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"tasks.source: .*{name}.*{message}"):
        tasks(tmp_path / name, env={"reward": "number"})
