"""The task contract, on the built-in tasks."""

from functools import partial

import mujoco
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from headrace import HeadraceError, InputError, envs
from headrace.robots import Hand, HumanoidTrack, HumanoidWalk, Quadruped, reward, terrain
from headrace.robots.mujoco_physics import MujocoPhysics
from headrace.robots.settings import Randomise

TASKS = [Quadruped, partial(Quadruped, terrain="rough"), HumanoidWalk, HumanoidTrack, Hand]
PLAIN = dict.fromkeys(Randomise.model_fields.keys() - {"push_seconds"}, 0)
FIRM = {"stiffness": 100, "damping": 5}  # so that a robot that does nothing soon stands still


def rest(slots, count):
    return slots.step({"action": np.zeros((count, *slots.spaces.action_space.shape))})


@pytest.mark.parametrize("task", TASKS)
def test_a_slot_plays_as_it_would_alone_and_its_terms_add_up(task):
    settings = {"episode_seconds": 0.5, "randomise.push_seconds": 0.2}
    batch, alone = task(**settings).as_slots(5, 2), task(**settings).as_slots(1, 1)
    np.testing.assert_array_equal(batch.reset([5, 6, 7, 8, 9])["obs/policy"][2], alone.reset([7])["obs/policy"][0])
    total, episodes = 0.0, 0
    for action in np.random.default_rng(0).uniform(-1, 1, (60, 5, *batch.spaces.action_space.shape)):
        ours, theirs = batch.step({"action": action}), alone.step({"action": action[2:3]})
        for key, array in theirs.observation.items():
            np.testing.assert_allclose(ours.observation[key][2], array[0], atol=1e-5)
        total += theirs.reward[0]
        if theirs.endings:
            terms = [values[0] for name, values in theirs.endings.measures.items() if name.startswith("reward/")]
            assert sum(terms) == pytest.approx(total, abs=1e-5)
            total, episodes = 0.0, episodes + 1
    assert episodes >= 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("task", TASKS)
def test_each_is_a_gymnasium_environment_too(task):
    check_env(env := task(), skip_render_check=True)
    layout, history = (env.manifest()[key] for key in ("observation_layout", "observation_history"))
    assert history * (layout[-1]["start"] + layout[-1]["size"]) == env.observation_space["policy"].shape[0]


def test_the_manifest_says_enough_to_rebuild_an_observation_and_a_torque():
    task = Quadruped(randomise=PLAIN, substeps=1, control_seconds=0.005)
    manifest, model, action = task.manifest(), task.scene.model, np.linspace(-4, 4, 12)
    task.reset(seed=0)
    observed = task.step(action)[0]["policy"]
    parts = {part["name"]: observed[part["start"] :][: part["size"]] for part in manifest["observation_layout"]}
    data = mujoco.MjData(model)
    data.qpos[:], data.qvel[:], data.ctrl[:] = task.physics.qpos[0], task.physics.qvel[0], task.targets[0]
    mujoco.mj_forward(model, data)
    for at, joint in enumerate(manifest["joints"]):
        state = data.joint(joint["name"])
        assert parts["joint_positions"][at] == pytest.approx(state.qpos[0] - joint["home"], abs=1e-6)
        target = joint["home"] + manifest["action_scale"] * action[at]
        pull = joint["stiffness"] * (target - state.qpos[0]) - joint["damping"] * state.qvel[0]
        assert state.qfrc_actuator[0] == pytest.approx(np.clip(pull, -joint["effort"], joint["effort"]))
    spin = np.zeros(6)
    mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_XBODY, task.scene.base, spin, 1)
    np.testing.assert_allclose(parts["gyro"], spin[:3], atol=1e-6)
    np.testing.assert_allclose(parts["gravity"], -data.body("trunk").xmat[6:], atol=1e-6)
    angle = 2 * np.pi * manifest["gait_hz"] / manifest["control_hz"]
    np.testing.assert_allclose(parts["gait_phase"], [np.sin(angle), np.cos(angle)], atol=1e-6)


def test_randomisation_fills_its_ranges_and_never_compounds():
    slots = Quadruped(episode_seconds=0.02).as_slots(200, 1)
    slots.reset(range(200))
    for _ in range(8):
        rest(slots, 200)
    batch, model = slots._task.physics._batch, slots._task.scene.model
    for field, column, width in (
        ("body_mass", np.s_[3], 0.1),
        ("actuator_gainprm", np.s_[4, 0], 0.1),
        ("actuator_biasprm", np.s_[4, 2], 0.1),
        ("geom_friction", np.s_[0, 0], 0.2),
        ("dof_armature", np.s_[9], 0.2),
        ("body_mass", np.s_[1], 0.1 + 1.5 / 7),
    ):
        shares = np.array([row[column] for row in batch.expanded(field)]) / getattr(model, field)[column] - 1
        assert 0.8 * width < -shares.min() <= width
        assert 0.8 * width < shares.max() <= width
    np.testing.assert_allclose(
        batch.expanded("body_inertia")[:, 3, 0] / batch.expanded("body_mass")[:, 3],
        model.body_inertia[3, 0] / model.body_mass[3],
    )
    assert 0.045 < np.abs(batch.expanded("body_ipos")[:, 1] - model.body_ipos[1]).max() <= 0.05


def test_delays_pushes_and_noise_happen_only_when_asked_for():
    def play(**on):
        task = Quadruped(randomise=PLAIN | on, **FIRM)
        task.reset(seed=0)
        offset = task.step(np.ones(12))[0]["policy"][:12] - task.joint_positions()[0]
        moved, speeds = task.targets[0] - task.home, []
        for _ in range(100):
            speeds.append(np.abs(task.step(np.zeros(12))[0]["critic"][:2]).max())
        return np.abs(offset).max(), moved.mean(), max(speeds[60:])

    noise, moved, speed = play()
    assert (noise < 1e-6, moved, speed < 0.1) == (True, pytest.approx(0.25), True)
    assert 0.005 < play(noise=1)[0] <= 0.01
    assert play(delay=1)[1] == 0
    assert play(push=0.5, push_seconds=0.2)[2] > 0.2


def test_a_backend_that_lacks_a_randomisation_says_so(monkeypatch):
    monkeypatch.setattr(MujocoPhysics, "parameters", MujocoPhysics.parameters - {"armature"})
    with pytest.raises(InputError, match=r"randomise\.armature: the mujoco backend cannot"):
        Quadruped()
    assert Quadruped(randomise={"armature": 0}).settings.randomise.push == 0.5


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e6])
def test_a_simulation_that_diverges_is_reset_and_marked_and_disturbs_no_other(value, capfd):
    slots, calm = Quadruped().as_slots(3, 1), Quadruped().as_slots(3, 1)
    slots.reset([1, 2, 3]), calm.reset([1, 2, 3])
    slots._task.physics.qvel[1, 7] = value
    step, expected = rest(slots, 3).conformed(slots.spaces), rest(calm, 3)
    assert [list(step.endings[at]) for at in (0, 1, 3, 5)] == [[1], [False], [False], [True]]
    np.testing.assert_array_equal(step.observation["obs/policy"][[0, 2]], expected.observation["obs/policy"][[0, 2]])
    assert rest(slots, 3).endings is None


def test_a_model_that_always_diverges_is_an_error():
    slots = Quadruped(stiffness=1e12, effort=0).as_slots(2, 1)
    with pytest.raises(HeadraceError, match="every simulation diverges"):
        for _ in range(100):
            rest(slots, 2)


def test_terms_can_be_added_reweighted_and_removed():
    class Mine(Quadruped):
        gait_phase = None

        @reward(3.0)
        def bonus(self):
            return np.ones(self.count)

    task = Mine(episode_seconds=0.1, rewards={"pose": 0, "bonus": 5})
    task.reset(seed=0)
    *_, truncated, info = [task.step(np.zeros(12)) for _ in range(5)][-1]
    assert (truncated, info["reward/bonus"], "reward/pose" in info) == (True, pytest.approx(0.5), False)
    assert task.observation_space["policy"].shape == (45,)

    class Wrong(Quadruped):
        @reward(1.0)
        def joints(self):
            return self.action

    with pytest.raises(InputError, match="the reward joints gives 12 numbers"):
        Wrong()


def test_the_runs_time_limit_replaces_the_tasks_own():
    slots = envs.slots(lambda: envs.make("headrace.robots:Quadruped", {}, max_episode_steps=3), 2)
    slots.reset([0, 1])
    assert [rest(slots, 2).endings is None for _ in range(3)] == [True, True, False]


def test_standing_still_succeeds_only_when_that_is_the_command():
    for forward, success in (0.0, True), (0.25, False):
        still = {"forward": (forward, forward), "sideways": (0, 0), "turning": (0, 0), "episode_seconds": 2}
        task = Quadruped(randomise=PLAIN, **FIRM, **still)
        task.reset(seed=0)
        info = [task.step(np.zeros(12)) for _ in range(100)][-1][-1]
        assert (info["is_success"], info["velocity_error"]) == (success, pytest.approx(forward, abs=0.06))


def test_the_terrains_heights_are_those_that_the_physics_has():
    task = Quadruped(terrain="rough")
    model, data, ground = task.scene.model, task.scene.posed(task.scene.home), task._terrain
    middles = ground.middles(np.arange(terrain.LEVELS).repeat(20))
    places = middles + np.random.default_rng(0).uniform(-4, -2, middles.shape)
    geom, down = model.geom("headrace_terrain").id, np.array([0.0, 0, -1])
    drops = [mujoco.mj_rayHfield(model, data, geom, np.array([*place, 1]), down) for place in places]
    np.testing.assert_allclose(ground.height(places), 1 - np.array(drops), atol=1e-6)
    np.testing.assert_allclose(ground.height(places + terrain.PERIOD), ground.height(places), atol=1e-9)
    assert ground.height(places[:20]).max() == 0 < 0.05 < np.ptp(ground.height(places[-20:]))


def test_the_curriculum_moves_up_after_a_success_and_down_after_a_fall():
    still = {"forward": (0, 0), "sideways": (0, 0), "turning": (0, 0), "episode_seconds": 1, "roughness": 0.01}
    slots = Quadruped(terrain="rough", randomise=PLAIN, **FIRM, **still).as_slots(24, 1)
    slots.reset(range(24))
    first, second = (([rest(slots, 24) for _ in range(50)][-1]).endings.measures["level"] for _ in range(2))
    assert set(first) == set(range(terrain.LEVELS))
    assert (second == first + 1)[first < terrain.LEVELS - 1].all()
    for _ in range(2):
        before = slots._task._levels.copy()
        slots._task.physics.qpos[:, 3:7] = [0, 1, 0, 0]
        assert rest(slots, 24).endings.terminated.all()
        assert (slots._task._levels == np.maximum(before - 1, 0)).all()


def test_a_robot_that_is_exactly_on_the_clip_gets_every_term_in_full(monkeypatch):
    task = HumanoidTrack(randomise=PLAIN)
    task.reset(seed=0)

    def glide(targets):
        frame = task._frames + 1
        task.physics.set_state(np.arange(1), task._qpos[frame], task._qvel[frame])
        return np.zeros(1, bool)

    monkeypatch.setattr(task.physics, "step", glide)
    outcomes = [task.step(np.zeros(19))]
    while not outcomes[-1][3]:
        outcomes.append(task.step(np.zeros(19)))
    np.testing.assert_allclose([outcome[1] for outcome in outcomes[1:]], 5 * 0.02)
    assert outcomes[-1][4]["is_success"]
    assert task._frames[0] == 500
