"""The MotrixSim backend, against MuJoCo."""

import subprocess
import sys
from itertools import product

import numpy as np
import pytest

from headrace.errors import InputError
from headrace.robots import Hand, HumanoidTrack, HumanoidWalk, Quadruped, surroundings
from headrace.robots.physics import simulate
from headrace.robots.scene import Scene
from headrace.robots.settings import Settings

pytest.importorskip("motrixsim")

ALL = np.arange(3)
FRAMES = {
    "site": 'objtype="site" objname="tip"',
    "body": 'objtype="body" objname="arm"',
    "xbody": 'objtype="xbody" objname="arm"',
    "geom": 'objtype="geom" objname="show"',
    "relative": 'objtype="site" objname="tip" reftype="xbody" refname="base"',
    "world": 'objtype="body" objname="world" reftype="site" refname="tip"',
}
SENSORS = {
    f"{kind} {name}": f"frame{kind} {frame}"
    for kind in ("pos", "quat", "xaxis", "yaxis", "zaxis", "linvel", "angvel")
    for name, frame in FRAMES.items()
    if (kind, name) not in {("linvel", "relative"), *product(("pos", "linvel"), ("body", "world"))}
} | {
    "gyro": 'gyro site="tip"',
    "clipped": 'gyro site="tip" cutoff="0.01"',
    "velocimeter": 'velocimeter site="tip"',
    "jointpos": 'jointpos joint="elbow"',
    "jointvel": 'jointvel joint="elbow"',
}
# Two free bodies with a fixed one between them, and every kind of joint.
MENAGERIE = f"""<mujoco><compiler angle="radian"/><worldbody>
  <body name="base" pos="0 0 5" quat="1 2 3 4"><freejoint/><geom size=".1"/>
    <body name="arm" pos=".3 0 0">
      <joint name="elbow" axis="0 1 0" pos="-.1 0 0" ref=".2" armature=".02" damping=".1"/>
      <joint name="reach" type="slide" axis="1 0 0" stiffness="20" armature=".5"/>
      <geom type="box" size=".1 .05 .03" pos=".05 .02 0" quat="4 1 0 1"/>
      <geom name="show" size=".01" pos="0 .1 0" contype="0" conaffinity="0"/>
      <site name="tip" pos=".2 0 0" quat="3 1 0 1"/>
      <body pos=".3 0 0"><body><joint type="ball"/><geom size=".05" pos=".1 0 0"/></body></body>
    </body>
  </body>
  <body pos="9 0 1"><geom size=".1"/></body>
  <body pos="3 0 .1"><freejoint/><geom size=".1" mass="2"/><site name="skin" size=".2"/></body>
</worldbody><sensor>
  {"".join(f'<{sensor} name="{name}"/>' for name, sensor in SENSORS.items())}
  <accelerometer name="accelerometer" site="skin"/><touch name="touch" site="skin"/>
  <force name="force" site="tip"/><subtreeangmom name="momentum" body="base"/>
  <framelinvel name="closing" {FRAMES["relative"]}/><framepos name="centre" {FRAMES["body"]}/>
</sensor></mujoco>"""


def scene_of(folder, text, name="robot.xml", furnish=surroundings.add_floor):
    (folder / name).write_text(text)
    return Scene(Settings(model=folder / name, stiffness=20, damping=0.5, substeps=4), False, furnish)


def beside_a_servo(bodies, rest=""):
    servo = '<body pos="9 9 9"><joint name="servo"/><geom size=".1"/></body>'
    return f"<mujoco><worldbody>{bodies}{servo}</worldbody>{rest}</mujoco>"


@pytest.fixture(scope="module")
def menagerie(tmp_path_factory):
    return scene_of(tmp_path_factory.mktemp("model"), MENAGERIE)


@pytest.fixture(scope="module")
def dog():
    return Quadruped().scene


def start(scene, qpos=None, qvel=0.0, values=None):
    """Both backends, MuJoCo first. `values` are for the middle slot only."""
    qpos = np.broadcast_to(scene.home if qpos is None else qpos, (3, scene.model.nq))
    pair = [simulate(scene, backend, 3, 1) for backend in ("mujoco", "motrix")]
    for physics in pair:
        if values:
            physics.set_parameters(ALL[1:2], values)
        physics.set_state(ALL, qpos, np.broadcast_to(qvel, (3, scene.model.nv)))
    return pair


def run(pair, scene, steps, offset=0.0):
    for physics in pair:
        for _ in range(steps):
            assert not physics.step(np.tile(scene.home[scene.positions] + offset, (3, 1))).any()


def tumbling(scene):
    return np.random.default_rng(0).normal(size=scene.model.nv) * (np.arange(scene.model.nv) < 11)


def assert_agree(pair, tolerance):
    theirs, ours = pair
    for name in ("qpos", "qvel", "body_positions"):
        assert getattr(ours, name).dtype == np.float64
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), atol=tolerance, err_msg=name)
    signs = np.sign((ours.body_orientations * theirs.body_orientations).sum(-1, keepdims=True))
    np.testing.assert_allclose(ours.body_orientations * signs, theirs.body_orientations, atol=tolerance)


def settled(menagerie):
    """Its ball is at the depth where it rests, so that only smooth dynamics are compared."""
    qpos = menagerie.home.copy()
    qpos[-5] -= 0.000367
    return qpos


def test_free_flight_agrees(menagerie):
    pair = start(menagerie, settled(menagerie), tumbling(menagerie))
    assert_agree(pair, 1e-5)
    run(pair, menagerie, 10, 0.2)
    assert_agree(pair, 1e-3)


def test_servos_stop_at_their_effort(dog):
    qpos = dog.home.copy()
    qpos[2] = 5
    pair = start(dog, qpos)
    run(pair, dog, 1, np.tile([3.0, 0, 0], 4))
    assert_agree(pair, 1e-3)


def test_standing_agrees(dog):
    theirs, ours = pair = start(dog)
    run(pair, dog, 15)
    np.testing.assert_allclose(ours.body_positions, theirs.body_positions, atol=0.01)


@pytest.mark.parametrize("name", ["mass", "centre", "armature", "stiffness", "damping"])
def test_a_parameter_has_the_same_effect(menagerie, name):
    model, random = menagerie.model, np.random.default_rng(1)
    nominal = {"mass": model.body_mass, "centre": model.body_ipos, "armature": model.dof_armature}
    nominal |= menagerie.servos._asdict()
    values = {name: nominal[name] * random.uniform(1.5, 3, (1, *nominal[name].shape))}
    theirs, ours = pair = start(menagerie, settled(menagerie), tumbling(menagerie), values)
    run(pair, menagerie, 5, 0.2)
    assert name in ours.parameters
    assert np.abs(theirs.qvel[1] - theirs.qvel[0]).max() > 0.02
    np.testing.assert_allclose(ours.qvel[:, :11], theirs.qvel[:, :11], atol=1e-3)


def test_friction_has_the_same_effect(tmp_path):
    scene = scene_of(
        tmp_path, beside_a_servo('<body pos="0 0 .02"><freejoint/><geom type="box" size=".3 .3 .02"/></body>')
    )
    pair = start(scene, qvel=np.eye(7)[0], values={"friction": np.full((1, scene.model.ngeom), 0.25)})
    run(pair, scene, 25)
    for physics in pair:  # it slides v^2 / (2 mu g)
        np.testing.assert_allclose(physics.qpos[:, 0], 1 / (2 * 9.81 * np.array([1, 0.25, 1])), atol=0.01)


@pytest.mark.parametrize(
    ("body", "joint", "lost"), [("", 'armature="1"', {"armature"}), ('gravcomp=".5"', "", {"mass", "centre"})]
)
def test_parameters_that_would_differ_are_not_offered(tmp_path, body, joint, lost):
    ball = f'<body pos="0 0 1" {body}><joint type="ball" {joint}/><geom size=".1" pos=".2 0 0"/></body>'
    scene = scene_of(tmp_path, beside_a_servo(ball))
    theirs, ours = pair = start(scene)
    run(pair, scene, 5)
    assert_agree(pair, 1e-3)
    assert theirs.parameters - ours.parameters == lost


def test_equalities_agree(tmp_path):
    arm = '<body name="{0}" pos="{1} 0 1"><joint name="{0}" axis="0 1 0"/><geom size=".1" pos=".2 0 0"/></body>'
    rest = """<equality><joint joint1="a" joint2="b" polycoef="0 -.5 0 0 0"/><connect body1="c" anchor=".3 0 0"/>
      </equality>"""
    scene = scene_of(tmp_path, beside_a_servo("".join(map(arm.format, "abc", range(3))), rest))
    theirs, ours = pair = start(scene)
    run(pair, scene, 10)
    np.testing.assert_allclose(ours.qpos, theirs.qpos, atol=0.02)


def test_a_reset_touches_only_its_slots_and_keeps_their_parameters(dog):
    values = {"mass": 1.5 * dog.model.body_mass[None], "stiffness": 2 * dog.servos.stiffness[None]}
    physics, fresh = (start(dog, values=values)[1] for _ in range(2))
    run([physics], dog, 5, 0.1)
    first = physics.qpos.copy()
    physics.set_state(ALL[1:], np.tile(dog.home, (2, 1)), np.zeros((2, dog.model.nv)))
    np.testing.assert_array_equal(physics.qpos[0], first[0])
    np.testing.assert_array_equal(physics.body_positions[1:], fresh.body_positions[1:])
    run([physics], dog, 5, 0.1)
    np.testing.assert_allclose(physics.qpos[1:], first[1:], atol=1e-4)


@pytest.mark.parametrize("where", ["qpos", "qvel", "targets"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_broken_simulation_is_alone_and_can_be_mended(dog, where, value, capfd):
    physics, healthy = start(dog)[1], start(dog)[1]
    good = {"qpos": physics.qpos.copy(), "qvel": physics.qvel.copy(), "targets": physics.qpos[:, dog.positions]}
    bad = {name: rows.copy() for name, rows in good.items()}
    bad[where][1, 3] = value
    physics.set_state(ALL, bad["qpos"], bad["qvel"])
    healthy.set_state(ALL, good["qpos"], good["qvel"])
    for targets in (bad["targets"], good["targets"]):
        assert physics.step(targets).tolist() == [False, True, False]
    run([healthy], dog, 2)
    np.testing.assert_allclose(physics.qpos[::2], healthy.qpos[::2], atol=1e-4)
    physics.set_state(ALL[1:2], good["qpos"][1:2], good["qvel"][1:2])
    run([physics], dog, 2)
    np.testing.assert_allclose(physics.qpos[1], healthy.qpos[1], atol=1e-4)
    assert capfd.readouterr() == ("", "")


def test_an_explosion_is_stopped_quietly(menagerie, capfd):
    _, physics = start(menagerie, qvel=np.outer([0, 3000, 0], tumbling(menagerie).clip(-1, 1)))
    assert physics.step(np.zeros((3, 2))).tolist() == [False, True, False]
    physics.set_state(ALL[1:2], physics.qpos[:1], physics.qvel[:1])
    run([physics], menagerie, 2)
    np.testing.assert_allclose(physics.qpos[1], physics.qpos[0], atol=1e-4)
    assert capfd.readouterr() == ("", "")


def test_a_panic_breaks_only_its_own_simulation(dog):
    physics, healthy = start(dog)[1], start(dog)[1]
    velocities = np.zeros((3, dog.model.nv), np.float32)
    velocities[1] = np.nan
    physics._data.set_dof_vel(velocities)  # behind the checks that would stop it
    assert physics.step(np.tile(dog.home[dog.positions], (3, 1))).tolist() == [False, True, False]
    physics.set_state(ALL[1:2], physics.qpos[:1], physics.qvel[:1])
    run([physics], dog, 1)
    run([healthy], dog, 2)
    np.testing.assert_allclose(physics.qpos[1], healthy.qpos[1], atol=1e-4)
    np.testing.assert_allclose(physics.qpos[::2], healthy.qpos[::2], atol=1e-4)


def test_sensors_agree(menagerie):
    theirs, ours = pair = start(menagerie, settled(menagerie), tumbling(menagerie))
    for steps in (0, 5):
        run(pair, menagerie, steps, 0.2)
        for name in SENSORS:
            sign = np.sign(ours.sensor(name)[0] @ theirs.sensor(name)[0]) if name.startswith("quat") else 1
            np.testing.assert_allclose(sign * ours.sensor(name), theirs.sensor(name), atol=1e-3, err_msg=name)
    for name in ("accelerometer", "touch"):
        np.testing.assert_allclose(ours.sensor(name), theirs.sensor(name), atol=0.05, err_msg=name)
    ours.set_state(ALL[:1], ours.qpos[:1], ours.qvel[:1])
    assert (ours.sensor("touch")[:, 0] > 0).tolist() == [False, True, True]


@pytest.mark.parametrize("name", ["force", "momentum", "closing", "centre", "absent"])
def test_other_sensors_are_refused_by_name(menagerie, name):
    with pytest.raises(InputError, match=name):
        simulate(menagerie, "motrix", 1, 1).sensor(name)


def test_the_same_things_collide(tmp_path):
    def ball(name, x, extra=""):
        return f'<body name="{name}" pos="{x} 0 1.2"><freejoint/><geom name="{name}" size=".1" {extra}/></body>'

    bodies = f"""<body name="table" pos="0 0 1"><geom name="table" type="box" size="8 1 .1"/></body>
      {ball("plain", 0)}{ball("masked", 1, 'contype="2" conaffinity="2"')}{ball("excluded", 2)}
      {ball("paired", 3, 'contype="0" conaffinity="0"')}
      <body pos="4 0 1.2"><freejoint/><geom type="mesh" mesh="wedge"/></body>
      <body pos="0 5 1"><joint/><geom type="box" size="1 1 .1"/>
        <body pos="0 0 .2"><joint type="slide"/><geom size=".1"/></body></body>"""
    rest = """<contact><exclude body1="table" body2="excluded"/><pair geom1="table" geom2="paired"/></contact>
      <asset><mesh name="wedge" vertex="0 0 -.1  .4 0 -.1  0 .3 -.1  .4 .3 -.1  0 0 .1  .05 .05 0"/></asset>"""
    scene = scene_of(tmp_path, beside_a_servo(bodies, rest))
    theirs, ours = pair = start(scene)
    run(pair, scene, 15)
    assert (ours.body_positions[0, 2:9, 2] < 0.9).tolist() == [False, True, True, False, False, False, True]
    np.testing.assert_allclose(ours.body_positions, theirs.body_positions, atol=3e-3)


def test_rough_ground_is_in_the_same_place():
    scene = Quadruped(terrain="rough").scene
    qpos = np.tile(scene.home, (3, 1))
    qpos[:, :3] = [[44, 2, 0.52], [46.3, 5.1, 0.52], [28, 3.3, 0.52]]
    theirs, ours = pair = start(scene, qpos)
    run(pair, scene, 12)
    assert np.ptp(theirs.qpos[:, 2]) > 0.04
    np.testing.assert_allclose(ours.qpos[:, :3], theirs.qpos[:, :3], atol=0.015)


def test_a_urdf_with_a_mesh_agrees(tmp_path):
    (tmp_path / "wedge.obj").write_text("v 0 0 0\nv .2 0 0\nv 0 .2 0\nv 0 0 .2\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n")
    text = """<robot name="arm"><link name="stand"/>
      <link name="arm"><collision><geometry><mesh filename="wedge.obj"/></geometry></collision></link>
      <joint name="elbow" type="revolute"><parent link="stand"/><child link="arm"/><origin xyz="0 0 1" rpy=".3 0 0"/>
        <axis xyz="0 1 0"/><limit lower="-1" upper="1" effort="3" velocity="9"/></joint></robot>"""
    scene = scene_of(tmp_path, text, "arm.urdf")
    pair = start(scene)
    run(pair, scene, 5, 0.1)
    assert_agree(pair, 1e-3)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ('<equality><weld name="glue" body1="ball"/></equality>', "weld equalities, such as 'glue'"),
        ('<tendon><fixed name="cord" stiffness="1"><joint joint="servo" coef="1"/></fixed></tendon>', "tendons.*cord"),
        ('<contact><exclude body1="world" body2="ball"/></contact>', "the world, such as 'ball'"),
        ('<default><joint damping="1"/></default>', "ball joints with damping.*'ball'"),
        ('<option viscosity="0.1"/>', "fluids"),
    ],
)
def test_what_would_differ_is_refused(tmp_path, rest, message):
    scene = scene_of(tmp_path, beside_a_servo('<body name="ball"><joint type="ball"/><geom size=".1"/></body>', rest))
    with pytest.raises(InputError, match=message):
        simulate(scene, "motrix", 1, 1)


@pytest.mark.parametrize("kind", [Quadruped, HumanoidWalk, HumanoidTrack, Hand])
def test_a_task_steps_alike(kind, capfd):
    rewards, firsts = [], []
    for backend in ("mujoco", "motrix"):
        slots = kind(backend=backend, episode_seconds=0.2).as_slots(4, 1)
        firsts.append(slots.reset(range(4))["obs/policy"])
        steps = [slots.step({"action": np.zeros((4, *slots.spaces.action_space.shape))}) for _ in range(12)]
        assert any(step.endings for step in steps)
        assert all(step.endings.diverged is None for step in steps if step.endings)
        rewards.append(np.mean([step.reward for step in steps]))
    np.testing.assert_allclose(*firsts, atol=1e-5)
    assert rewards[1] == pytest.approx(rewards[0], rel=0.1, abs=0.005)
    assert capfd.readouterr() == ("", "")


def test_importing_prints_nothing():
    command = [sys.executable, "-c", "import headrace.robots.motrix_physics"]
    assert subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True).stdout == b""
