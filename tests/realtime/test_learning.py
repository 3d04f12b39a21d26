"""The invariants of the residual, the rows and the losses."""

import asyncio
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st
from toy_realtime import Slider, answer, ramp, rules

from headrace import InputError, codec, configure, trees
from headrace.algorithms.smoothrl import SmoothRL
from headrace.chunks import policy as policies
from headrace.chunks import recording, rows
from headrace.chunks.base import BasePolicy
from headrace.chunks.evaluation import record
from headrace.chunks.shapes import Shapes, shrink
from headrace.chunks.turns import Turns
from headrace.realtime import Absolute, Residual
from headrace.realtime.robot import spaces_of
from headrace.v1 import robot_pb2 as pb

SHAPES = Shapes.of(spaces_of(Slider()))


def config(**keys):
    own = {"base.id": "toy_realtime:ramp", "timing.window": 3, "timing.episode_seconds": 1, "algorithm.bound": [0.5, 0]}
    return configure.build(configure.read("smoothrl") | own | {key.replace("__", "."): v for key, v in keys.items()})


def shaken(state, size=1.0):
    """As if it had been trained."""
    random = np.random.default_rng(0)
    actor = jax.tree.map(lambda x: x + size * random.normal(size=x.shape).astype(np.float32), state["actor"]["params"])
    return state | {"actor": state["actor"] | {"params": actor, "trained": np.True_}}


@pytest.fixture(scope="module")
def parts():
    run = config(algorithm__noise=2)
    algorithm = SmoothRL(run, SHAPES)
    return policies.ChunkPolicy(run, SHAPES, BasePolicy(run)), algorithm, algorithm.init(jax.random.key(0))


def episode_of(policy, state, explore=False, robot=None, seed=0, **options):
    weights = policy.on_device(trees.flatten(state["actor"]))
    terms = policies.rules(policy.config, stores=True)
    message = record(
        robot or Slider(), terms, lambda request: policy.decide(weights, 0, request, explore), seed, **options
    )
    return recording.read(message, policy.terms, policy.shapes)


def batch_of(algorithm, episode):
    replay = rows.Rows(algorithm.actor, 0.9, 1)
    count = replay.add(episode)
    return rows.gather(replay.snapshot(), np.arange(count))


def test_an_untrained_actor_is_the_base_and_no_residual_leaves_its_bound(parts):
    policy, _, state = parts
    base = ramp({"frame": 0}, 33).astype(np.float32)[3:]
    np.testing.assert_array_equal(episode_of(policy, state).issued[1:].reshape(-1, 2), base)
    for wild in state, shaken(state, 10):
        residuals = np.array(
            [episode_of(policy, wild, True, seed=s).issued[1:].reshape(-1, 2) - base for s in range(5)]
        )
        assert np.abs(residuals).max((0, 1)).tolist() == [pytest.approx(0.5, abs=1e-5), 0]


def test_a_users_own_network_starts_as_the_base_too(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    run = config(network__factory="residual_network:Residual")
    policy, state = policies.ChunkPolicy(run, SHAPES, BasePolicy(run)), SmoothRL(run, SHAPES).init(jax.random.key(0))
    assert episode_of(policy, state).issued[1:, :, 0].ravel().tolist() == list(range(3, 33))


def test_exploration_has_its_spread_and_is_smooth_across_chunks(parts):
    noise = np.array([[parts[0].residual.exploration(seed, k) for k in range(8)] for seed in range(400)]).reshape(
        400, -1
    )
    np.testing.assert_allclose(noise.std(0), 2, rtol=0.15)
    steps = np.diff(noise).std(0)
    assert steps.max() < min(0.2, 1.3 * steps.min())


def test_the_tail_has_the_residual_faded_out(parts):
    chunk = parts[0].residual.apply(np.zeros((12, 2)), np.array([[0.2], [0.4], [0.6]]))
    np.testing.assert_allclose(chunk[:, 0], [0, 0, 0, 0.1, 0.2, 0.3, 0.2, 0.1, 0, 0, 0, 0])


def test_the_value_gradient_is_through_the_execution_slots_alone_yet_the_committed_ones_matter(parts):
    policy, algorithm, state = parts
    now = batch_of(algorithm, episode_of(policy, state))["now"]
    chunk = jnp.zeros((len(now["committed"]), 6, 1))

    def slopes(algorithm):
        return np.abs(jax.grad(lambda chunk: algorithm.value_of_chunk(state, now, chunk).sum())(chunk)).sum((0, 2))

    assert (slopes(algorithm) > 0).tolist() == [False] * 3 + [True] * 3
    assert (slopes(SmoothRL(config(algorithm__gradient="all"), SHAPES)) > 0).all()
    moved = now | {"committed": now["committed"] + 0.1}
    assert (algorithm.value_of_chunk(state, moved, chunk) != algorithm.value_of_chunk(state, now, chunk)).all()


def test_nan_in_the_bases_discarded_slots_changes_no_row(parts, monkeypatch):
    policy, algorithm, state = parts
    clean = batch_of(algorithm, episode_of(policy, shaken(state), True))
    monkeypatch.setattr(policy._base, "_policy", lambda seen: np.where(np.arange(12)[:, None] < 6, ramp(seen), np.nan))
    jax.tree.map(np.testing.assert_array_equal, batch_of(algorithm, episode_of(policy, shaken(state), True)), clean)


def test_a_window_that_has_no_proposal_costs_only_the_rows_that_need_one(parts):
    message = episode_of(parts[0], parts[2]).message
    message.windows[4].ClearField("proposal")
    batch = batch_of(parts[1], recording.read(message, parts[0].terms, SHAPES))
    assert (batch["now"]["obs/robot/frame"] / 3).tolist() == [0, 1, 2, 5, 6, 7, 8, 9]


def test_a_decision_that_was_overtaken_is_dropped_so_that_the_newest_is_not_late_too():
    async def three_at_once():
        turns, busy = Turns(config().timing), threading.Event()
        first = asyncio.ensure_future(turns.run(busy.wait))
        waiting = [asyncio.ensure_future(turns.decide(name, lambda n=n: n)) for n, name in enumerate("aab")]
        await asyncio.sleep(0)
        busy.set()
        return (await asyncio.gather(first, *waiting, return_exceptions=True))[1:]

    overtaken, *others = asyncio.run(three_at_once())
    assert (str(overtaken), others) == ("the base policy is too slow", [1, 2])


def test_smoothness_counts_the_boundary_between_chunks(parts):
    still = {"committed": np.zeros((1, 3, 2)), "reference": np.zeros((1, 6, 2))}
    # A step of one bound into e: its velocities are 1 0 0, its accelerations 1 -1 0, and its jerks 1 -2 1.
    assert parts[1].roughness(still, jnp.ones((1, 3, 1))) == pytest.approx((0.05 * 1 + 2 + 6) / 3)


def test_interventions_that_issue_the_same_give_the_same_rows_and_are_what_the_anchor_aims_at(parts):
    policy, algorithm, state = parts

    def helped(command):
        robot = Slider()
        operator = lambda: command(len(robot.issued)) if len(robot.issued) >= 3 else None  # noqa: E731
        return batch_of(algorithm, episode_of(policy, state, robot=robot, operator=operator))

    batch = helped(lambda frame: Absolute([frame + 0.25, frame / 10]))
    jax.tree.map(np.testing.assert_allclose, helped(lambda frame: Residual([0.25, 0])), batch)
    assert batch["human"].all(1).tolist() == [True] * 9 + [False]
    assert algorithm._actor_step(state, batch)[1]["anchor_loss"] == pytest.approx(0.9 * 0.5**2, rel=0.2)


@pytest.mark.parametrize("windows", [1, 2])
@pytest.mark.parametrize("offset", range(6))
def test_the_windows_rewards_add_up_to_the_discounted_return(offset, windows):
    frames, gamma = 13 + offset, 0.9
    episode = recording.read(record(Slider(frames), rules(), answer, 0), rules().terms, SHAPES)
    reward, discount, ahead = rows.backups(episode, gamma, windows)
    total, weight, k = 0.0, 1.0, 0
    while weight:
        total, weight, k = total + weight * reward[k], weight * discount[k], k + ahead[k]
    assert total == pytest.approx(sum(gamma**frame * (frame + 1) for frame in range(frames)))


def test_a_time_limit_bootstraps_and_a_cut_within_a_window_gives_no_row_for_it():
    message = record(Slider(), rules(max_windows=4), answer, 0)
    assert rows.backups(recording.read(message, rules().terms, SHAPES), 0.5, 1)[1].tolist() == [0.125] * 4
    message = record(Slider(11), rules(), answer, 0)
    message.terminated = False
    assert len(rows.backups(recording.read(message, rules().terms, SHAPES), 0.5, 1)[0]) == 3


@pytest.mark.parametrize("seed", range(3))
def test_only_the_default_backup_matches_a_tabular_solution_off_policy(seed):
    """A window is one frame, whose action moves a deterministic chain. Behaviour is uniform, and the target is not."""
    random, gamma = np.random.default_rng(seed), 0.8
    following, rewards, target = (
        random.integers(4, size=(4, 2)),
        random.normal(size=(4, 2)),
        random.integers(2, size=(4, 2)),
    )
    following[:, 0] = [1, 2, 3, 0]
    exact = np.zeros((4, 2, 2))  # Q[s, c, e]
    for _ in range(200):
        exact = np.fromfunction(
            lambda s, c, e, q=exact: rewards[s, c] + gamma * q[following[s, c], e, target[following[s, c], e]],
            (4, 2, 2),
            dtype=int,
        )
    actions, states = random.integers(2, size=2001), [0]
    for action in actions[:-1]:
        states.append(following[states[-1], action])
    states, sources = np.array(states), np.ones((2001, 1), int)
    episode = recording.Recorded([], [], None, sources, rewards[states, actions][:, None], [], False, None, False, None)

    def error(windows):
        (reward, discount, ahead), q = rows.backups(episode, gamma, windows), np.zeros(16)
        cells, then = 4 * states[:-1] + 2 * actions[:-1] + actions[1:], np.arange(2000) + ahead
        greedy = 4 * states[then] + 2 * actions[then] + target[states[then], actions[then]]
        for _ in range(200):
            q = np.bincount(cells, reward + discount * q[greedy], 16) / np.bincount(cells, minlength=16)
        return np.abs(q - exact.ravel()).max()

    assert error(1) < 1e-9 < 0.05 < error(2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"timing__window": 4}, "wrong window: the run's is 4"),
        ({"timing__rate_hz": 20}, "wrong rate: the run's is 20"),
        ({"base__id": "toy_realtime:with_token"}, "wrong base policy"),
        ({"base__revision": "2"}, "wrong base policy"),
        ({"base__action_mode": "delta"}, "wrong action mode: the run's is delta, but this is for position"),
    ],
)
def test_data_of_another_window_rate_or_base_is_refused(change, message, parts):
    with pytest.raises(InputError, match=message):
        recording.read(episode_of(parts[0], parts[2]).message, policies.rules(config(**change), True).terms, SHAPES)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: m.windows[1].rewards.__setitem__(0, np.nan), "reward is not finite"),
        (lambda m: m.windows[1].rewards.__setitem__(0, 1e30), "reward is beyond"),
        (lambda m: m.windows[1].rewards.pop(), "one reward"),
        (lambda m: m.windows[1].sources.pop(), "windows of 3 frames"),
        (lambda m: m.windows[1].sources.__setitem__(0, 9), "known source"),
        (lambda m: m.windows[1].observation.pop("frame"), "expected the observations"),
        (
            lambda m: m.windows[1].issued.CopyFrom(codec.write(type(m.windows[1].issued)(), np.zeros(3))),
            "issued has shape",
        ),
        (lambda m: setattr(m, "episode", "../x"), "letters, digits and dashes"),
        (lambda m: m.ClearField("windows"), "needs windows"),
    ],
)
def test_a_malformed_episode_is_refused(spoil, message):
    spoil(spoiled := record(Slider(), rules(), answer, 0))
    with pytest.raises(InputError, match=message):
        recording.read(spoiled, rules().terms, SHAPES)


def test_the_residual_sees_images_only_if_the_base_gives_no_token():
    robot = spaces_of(Slider(camera=True))
    plain, tokened = (SmoothRL(config(algorithm__image_side=10), Shapes.of(robot, size)).actor.blank for size in (0, 2))
    assert plain["obs/robot/camera"].shape == (10, 10, 3)
    assert ("obs/robot/camera" in tokened, tokened["obs/token"].shape) == (False, (2,))


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 20))
def test_shrinking_keeps_an_images_mean(height, width, side):
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    assert shrink(image, side).shape == (min(height, side), min(width, side), 3)
    assert np.abs(shrink(image.repeat(side, 0).repeat(side, 1), side).mean() - image.mean()) < 1


def test_roughness_is_that_of_the_commanded_position():
    def cubic(request):
        return answer(request, np.outer((3 * request.decision + np.arange(6)) ** 3 / 1000, [1, 0]))

    episode = recording.read(record(Slider(), rules(), cubic, 0), rules().terms, SHAPES)
    episode.issued[0, :, 0] = np.arange(3) ** 3 / 1000
    assert recording.scored(episode, [0]).measures["rms_jerk"] == pytest.approx(6 / 1000 * 30**3, rel=1e-3)
    episode.issued[:, :, 0] = 3 * (np.arange(33).reshape(-1, 3) / 30) ** 2  # the velocity of t^3
    episode.message.terms.mode = pb.ACTION_MODE_VELOCITY
    assert recording.scored(episode, [0]).measures["rms_jerk"] == pytest.approx(6, rel=1e-3)
