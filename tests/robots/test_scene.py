"""Model files, settings and clips: what is taken from them, and what is refused."""

import numpy as np
import pytest
from harness import ROOT

from headrace import InputError, envs
from headrace.robots import Hand, HumanoidTrack, HumanoidWalk, Quadruped, Task
from headrace.robots.task import MODELS

ARM = ROOT / "examples" / "reach" / "arm.urdf"
CLIP = (MODELS / "exercise.csv").read_text()


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (Quadruped, {"rewards.poze": 1}, "unknown reward 'poze': did you mean pose"),
        (Quadruped, {"randomise": {"gravity": 1}}, "unknown randomisation 'gravity'"),
        (Quadruped, {"terain": "rough"}, "unknown setting 'terain': did you mean terrain"),
        (Quadruped, {"substeps": 0}, "substeps: input should be greater"),
        (Quadruped, {"forward": [1, -1]}, "forward: .* lower end comes first"),
        (Quadruped, {"joints": ["front_left_knee"]}, "unknown joint in quadruped.xml, 'front_left_knee'"),
        (Quadruped, {"home": {"*elbow": 1}}, r"unknown joint in home, '\*elbow'"),
        (Quadruped, {"home": {"*calf": 0}}, "front_left_calf would be at 0, outside its range"),
        (Quadruped, {"feet": ["toe"]}, "unknown body in quadruped.xml, 'toe'"),
        (Quadruped, {"model": "nowhere.xml"}, "cannot read nowhere.xml"),
        (Quadruped, {"model": MODELS / "humanoid.xml"}, "needs 4 .* left_foot, right_foot"),
        (Quadruped, {"randomise.base_mass": 7}, "less than the base's own mass"),
        (HumanoidWalk, {"model": MODELS / "quadruped.xml"}, "front_left_hip has no position servo"),
        (Hand, {"object": "palm"}, "'palm' has no free joint"),
        (Hand, {"randomise.push": 1}, "only a robot with a floating base"),
        (Task, {}, "model: field required"),
    ],
)
def test_a_bad_setting_is_refused_by_name(task, settings, message):
    with pytest.raises(InputError, match=message):
        task(**settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<mujoco><worldbody>", "not valid MJCF or URDF"),
        ("", "not valid MJCF or URDF"),
        ('<mujoco><asset><mesh file="shin.stl"/></asset></mujoco>', r"does not compile: .*shin\.stl"),
        ('<mujoco><worldbody><geom size="1"/></worldbody></mujoco>', "needs named hinges or slides"),
    ],
)
def test_a_bad_model_file_is_refused(text, message, tmp_path):
    (tmp_path / "robot.xml").write_text(text)
    with pytest.raises(InputError, match=message):
        envs.make("headrace.robots:Quadruped", {"model": str(tmp_path / "robot.xml")})


def test_a_urdf_keeps_its_limits_and_its_fixed_links():
    task = Task(model=ARM, stiffness={"*": 30, "elbow": 10}, joints=["elbow", "pan"])
    assert task.manifest()["joints"] == [
        {"name": "elbow", "home": 0, "low": 0, "high": 2.6, "stiffness": 10, "damping": 0, "effort": 10},
        {"name": "pan", "home": 0, "low": -2, "high": 2, "stiffness": 30, "damping": 0, "effort": 20},
    ]
    np.testing.assert_allclose(task.physics.body_positions[0, task.scene.named("body", "tip").id], [0.55, 0, 0.3])


def test_a_files_own_actuators_give_the_order_the_gains_and_the_efforts(tmp_path):
    (tmp_path / "robot.xml").write_text(
        """<mujoco>
          <default><general ctrlrange="-0.01 0.01" gear="2"/></default>
          <worldbody>
            <body pos="0 0 1"><joint name="a" type="slide" axis="1 0 0"/><geom size="0.05" mass="1"/></body>
            <body pos="0 1 1"><joint name="b" type="slide" axis="1 0 0"/><geom size="0.05" mass="1"/></body>
            <body pos="0 2 1"><joint name="idle"/><geom size="0.05"/></body>
          </worldbody>
          <actuator><motor joint="b" ctrlrange="-3 3"/><position joint="a" kp="25" kv="5" gear="1"/></actuator>
          <sensor><jointpos name="where" joint="a"/></sensor>
        </mujoco>"""
    )
    plain = dict.fromkeys(["link_masses", "gains", "delay"], 0)
    task = Task(model=tmp_path / "robot.xml", stiffness={"b": 1000}, randomise=plain)
    assert task.scene.joints == ["b", "a"]
    assert np.array(task.scene.servos).tolist() == [[1000, 25], [0, 5], [6, np.inf]]
    task.reset(seed=0)
    task.step([4, 2])
    assert task.physics.qvel[0, 1] == pytest.approx(6 * 0.02)  # the most force, on 1 kg
    for _ in range(200):
        task.step([0, 2])
    assert task.physics.sensor("where")[0, 0] == pytest.approx(0.25 * 2, abs=1e-3)


def test_a_robot_that_is_fixed_to_the_world_is_set_free_to_walk(tmp_path):
    text = (MODELS / "quadruped.xml").read_text().replace("<freejoint/>", "").replace("0 0 0.315 1 0 0 0", "")
    (tmp_path / "robot.xml").write_text(text.replace("<worldbody>", '<worldbody><geom type="plane" size="1 1 1"/>'))
    fixed, free = Quadruped(model=tmp_path / "robot.xml"), Quadruped()
    np.testing.assert_allclose(fixed.reset(seed=3)[0]["policy"], free.reset(seed=3)[0]["policy"])
    assert fixed.feet.standing_height == pytest.approx(2 * 0.21 * np.cos(0.8) + 0.022)


def test_joints_that_are_left_out_are_held_at_home():
    task = HumanoidWalk(joints=HumanoidWalk().scene.joints[:12], home={"*elbow": -1.5})
    task.reset(seed=0)
    for _ in range(15):
        task.step(np.zeros(12))
    assert task.physics.qpos[0, task.scene.named("joint", "left_elbow").qposadr] == pytest.approx(-1.5, abs=0.15)
    assert {"name": "left_elbow", "home": -1.5, "stiffness": 30, "damping": 1.5} in task.manifest()["held_joints"]


def test_a_flag_goes_on_top_of_a_table_and_a_table_on_top_of_a_number():
    task = Quadruped(**{"randomise.push": 1, "randomise": {"push": 0.3}, "damping": {"*calf": 1}})
    assert (task.settings.randomise.push, task.scene.servos.damping[:3].tolist()) == (1, [0.5, 0.5, 1])


@pytest.mark.parametrize("terrain", ["flat", "rough"])
def test_a_model_may_have_an_empty_root_and_list_its_contacts_with_its_own_floor(terrain, tmp_path):
    text = (MODELS / "quadruped.xml").read_text().replace('conaffinity="1"', "").replace("<freejoint/>", "")
    text = text.replace("<worldbody>", '<worldbody><geom name="floor" type="plane" size="1 1 1"/><body><freejoint/>')
    feet = [f"{end}_{side}_foot" for end in ("front", "rear") for side in ("left", "right")]
    pairs = "".join(f'<pair geom1="floor" geom2="{foot}"/>' for foot in feet)
    (tmp_path / "robot.xml").write_text(text.replace("</worldbody>", f"</body></worldbody><contact>{pairs}</contact>"))
    task = Quadruped(model=tmp_path / "robot.xml", terrain=terrain)
    task.reset(seed=0)
    assert not any(task.step(np.zeros(12))[2] for _ in range(25))


def frames(text, folder):
    (folder / "clip.csv").write_text(text, newline="")
    return HumanoidTrack(clip=folder / "clip.csv").manifest()["clip"]


def test_a_clip_reads_the_same_however_it_was_saved(tmp_path):
    clean = frames(CLIP, tmp_path)
    assert len(clean["positions"]) == 501
    assert clean["positions"][100] == [float(word) for word in CLIP.splitlines()[51].split(",")[8:]]
    backwards = "\n".join(",".join(line.split(",")[::-1]) for line in CLIP.splitlines())
    for text in (
        "\ufeff" + CLIP.replace("\n", "\r\n\r\n"),
        CLIP.replace(",", ";").upper() + ";;\n",
        backwards,
        CLIP.replace("\n", ",\n"),
    ):
        assert frames(text, tmp_path) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("waist", "spine", "the column 'waist' once"),
        ("\n0.04,", "\n0,", "times that increase"),
        ("\n0.04,", "\nsoon,", "line 3, could not convert .*soon"),
        ("\n0.04,", "\nnan,", "line 3, has a value that is not finite"),
        ("\n0.04,", "\n", "line 3, has 26 values"),
        ("\n10,", "\n1e9,", "are its times in seconds"),
        (",1,0,0,0,", ",1,1,0,0,", "unit quaternion"),
        (",0.6,", ",34,", "left_knee leaves its range"),
    ],
)
def test_a_bad_clip_is_refused(old, new, message, tmp_path):
    with pytest.raises(InputError, match=message):
        frames(CLIP.replace(old, new), tmp_path)
