<!-- A humanoid of 33 kg with 19 joints. Only its soles collide: a fall ends the episode before anything else lands. -->
<mujoco model="humanoid">
  <compiler angle="radian"/>
  <size memory="200K"/>
  <option tolerance="1e-5"><flag island="disable"/></option>
  <default>
    <joint axis="0 1 0" damping="0.1"/>
    <geom type="capsule" contype="0" conaffinity="0" rgba="0.25 0.27 0.3 1"/>
    <default class="leg"><joint armature="0.025" actuatorfrcrange="-88 88"/><position kp="100" kv="4"/></default>
    <default class="ankle"><joint armature="0.01" actuatorfrcrange="-50 50"/><position kp="40" kv="2"/></default>
    <default class="arm"><joint armature="0.01" actuatorfrcrange="-25 25"/><position kp="30" kv="1.5"/></default>
    <default class="blue"><geom rgba="0.1 0.45 0.7 1"/></default>
    <default class="orange">
      <geom rgba="0.9 0.5 0.1 1"/>
      <default class="sole">
        <geom type="box" pos="0.03 0 -0.03" size="0.1 0.04 0.012" mass="0.6" conaffinity="1"/>
      </default>
    </default>
  </default>
  <worldbody>
    <body name="pelvis">
      <freejoint/>
      <geom fromto="0 -0.05 -0.02 0 0.05 -0.02" size="0.07" mass="3.8"/>
      <body name="left_hip" pos="0 0.1 -0.09">
        <joint name="left_hip_pitch" class="leg" range="-2.5 1.5"/>
        <geom type="sphere" size="0.055" mass="1.4"/>
        <body name="left_hip_roll">
          <joint name="left_hip_roll" class="leg" axis="1 0 0" range="-0.5 1.5"/>
          <geom type="sphere" size="0.05" mass="1.2"/>
          <body name="left_thigh">
            <joint name="left_hip_yaw" class="leg" axis="0 0 1" range="-1 1"/>
            <geom fromto="0 0 -0.04 0 0 -0.3" size="0.05" mass="2" class="blue"/>
            <body name="left_shin" pos="0 0 -0.33">
              <joint name="left_knee" class="leg" range="0 2.6" actuatorfrcrange="-139 139"/>
              <geom fromto="0 0 0 0 0 -0.27" size="0.04" mass="1.9"/>
              <body name="left_ankle" pos="0 0 -0.31">
                <joint name="left_ankle_pitch" class="ankle" range="-0.9 0.55"/>
                <geom type="sphere" size="0.025" mass="0.1"/>
                <body name="left_foot">
                  <joint name="left_ankle_roll" class="ankle" axis="1 0 0" range="-0.35 0.35"/>
                  <geom class="sole"/>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
      <body name="right_hip" pos="0 -0.1 -0.09">
        <joint name="right_hip_pitch" class="leg" range="-2.5 1.5"/>
        <geom type="sphere" size="0.055" mass="1.4"/>
        <body name="right_hip_roll">
          <joint name="right_hip_roll" class="leg" axis="1 0 0" range="-1.5 0.5"/>
          <geom type="sphere" size="0.05" mass="1.2"/>
          <body name="right_thigh">
            <joint name="right_hip_yaw" class="leg" axis="0 0 1" range="-1 1"/>
            <geom fromto="0 0 -0.04 0 0 -0.3" size="0.05" mass="2" class="blue"/>
            <body name="right_shin" pos="0 0 -0.33">
              <joint name="right_knee" class="leg" range="0 2.6" actuatorfrcrange="-139 139"/>
              <geom fromto="0 0 0 0 0 -0.27" size="0.04" mass="1.9"/>
              <body name="right_ankle" pos="0 0 -0.31">
                <joint name="right_ankle_pitch" class="ankle" range="-0.9 0.55"/>
                <geom type="sphere" size="0.025" mass="0.1"/>
                <body name="right_foot">
                  <joint name="right_ankle_roll" class="ankle" axis="1 0 0" range="-0.35 0.35"/>
                  <geom class="sole"/>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
      <body name="torso" pos="0 0 0.04">
        <joint name="waist" class="leg" axis="0 0 1" range="-1.5 1.5"/>
        <geom type="box" pos="0 0 0.17" size="0.07 0.11 0.14" mass="7.2" class="blue"/>
        <geom type="sphere" pos="0.01 0 0.4" size="0.075" mass="1"/>
        <body name="left_shoulder" pos="0 0.17 0.27">
          <joint name="left_shoulder_pitch" class="arm" range="-3 1.5"/>
          <geom type="sphere" size="0.045" mass="0.8"/>
          <body name="left_upper_arm">
            <joint name="left_shoulder_roll" class="arm" axis="1 0 0" range="0 2.2"/>
            <geom fromto="0 0 -0.03 0 0 -0.19" size="0.033" mass="1.3" class="blue"/>
            <body name="left_forearm" pos="0 0 -0.21">
              <joint name="left_elbow" class="arm" range="-2.3 0"/>
              <geom fromto="0 0 0 0 0 -0.19" size="0.027" mass="0.9"/>
              <body name="left_hand" pos="0 0 -0.22"><geom type="sphere" size="0.035" mass="0.3" class="orange"/></body>
            </body>
          </body>
        </body>
        <body name="right_shoulder" pos="0 -0.17 0.27">
          <joint name="right_shoulder_pitch" class="arm" range="-3 1.5"/>
          <geom type="sphere" size="0.045" mass="0.8"/>
          <body name="right_upper_arm">
            <joint name="right_shoulder_roll" class="arm" axis="1 0 0" range="-2.2 0"/>
            <geom fromto="0 0 -0.03 0 0 -0.19" size="0.033" mass="1.3" class="blue"/>
            <body name="right_forearm" pos="0 0 -0.21">
              <joint name="right_elbow" class="arm" range="-2.3 0"/>
              <geom fromto="0 0 0 0 0 -0.19" size="0.027" mass="0.9"/>
              <body name="right_hand" pos="0 0 -0.22"><geom type="sphere" size="0.035" mass="0.3" class="orange"/></body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="left_hip_pitch" class="leg"/>
    <position joint="left_hip_roll" class="leg"/>
    <position joint="left_hip_yaw" class="leg"/>
    <position joint="left_knee" class="leg"/>
    <position joint="left_ankle_pitch" class="ankle"/>
    <position joint="left_ankle_roll" class="ankle"/>
    <position joint="right_hip_pitch" class="leg"/>
    <position joint="right_hip_roll" class="leg"/>
    <position joint="right_hip_yaw" class="leg"/>
    <position joint="right_knee" class="leg"/>
    <position joint="right_ankle_pitch" class="ankle"/>
    <position joint="right_ankle_roll" class="ankle"/>
    <position joint="waist" class="leg"/>
    <position joint="left_shoulder_pitch" class="arm"/>
    <position joint="left_shoulder_roll" class="arm"/>
    <position joint="left_elbow" class="arm"/>
    <position joint="right_shoulder_pitch" class="arm"/>
    <position joint="right_shoulder_roll" class="arm"/>
    <position joint="right_elbow" class="arm"/>
  </actuator>
  <keyframe>
    <key name="home" qpos="0 0 0.744 1 0 0 0  -0.3 0 0 0.6 -0.3 0  -0.3 0 0 0.6 -0.3 0  0  0.1 0.2 -0.6  0.1 -0.2 -0.6"/>
  </keyframe>
</mujoco>
