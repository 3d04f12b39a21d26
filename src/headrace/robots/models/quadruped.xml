<!-- A dog of 15 kg with 12 joints. Only its feet collide: a fall ends the episode before anything else lands. -->
<mujoco model="quadruped">
  <compiler angle="radian"/>
  <size memory="100K"/>
  <option tolerance="1e-5"><flag island="disable"/></option>
  <default>
    <joint armature="0.01" damping="0.1" axis="0 1 0" actuatorfrcrange="-24 24"/>
    <geom type="capsule" contype="0" conaffinity="0" rgba="0.25 0.27 0.3 1"/>
    <default class="hip"><joint axis="1 0 0" range="-1 1"/></default>
    <default class="motor"><geom type="sphere" size="0.04" mass="0.8"/></default>
    <default class="thigh">
      <joint range="-1.5 3.4"/>
      <geom fromto="0 0 0 0 0 -0.21" size="0.02" mass="0.3" rgba="0.1 0.45 0.7 1"/>
    </default>
    <default class="calf">
      <joint range="-2.7 -0.8" actuatorfrcrange="-45 45"/>
      <geom fromto="0 0 0 0 0 -0.2" size="0.012" mass="0.16"/>
    </default>
    <default class="foot">
      <geom type="sphere" pos="0 0 -0.21" size="0.022" mass="0.04" conaffinity="1" rgba="0.9 0.5 0.1 1"/>
    </default>
  </default>
  <worldbody>
    <body name="trunk">
      <freejoint/>
      <geom type="box" size="0.19 0.07 0.055" mass="6.7" rgba="0.1 0.45 0.7 1"/>
      <geom type="box" pos="0.24 0 0.02" size="0.05 0.05 0.035" mass="0.3"/>
      <body name="front_left_hip" pos="0.19 0.05 0">
        <joint name="front_left_hip" class="hip"/>
        <geom type="cylinder" fromto="0 0.03 0 0 0.08 0" size="0.045" mass="0.7"/>
        <body name="front_left_thigh" pos="0 0.095 0">
          <joint name="front_left_thigh" class="thigh"/>
          <geom class="motor"/>
          <geom class="thigh"/>
          <body name="front_left_calf" pos="0 0 -0.21">
            <joint name="front_left_calf" class="calf"/>
            <geom class="calf"/>
            <geom name="front_left_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="front_right_hip" pos="0.19 -0.05 0">
        <joint name="front_right_hip" class="hip"/>
        <geom type="cylinder" fromto="0 -0.03 0 0 -0.08 0" size="0.045" mass="0.7"/>
        <body name="front_right_thigh" pos="0 -0.095 0">
          <joint name="front_right_thigh" class="thigh"/>
          <geom class="motor"/>
          <geom class="thigh"/>
          <body name="front_right_calf" pos="0 0 -0.21">
            <joint name="front_right_calf" class="calf"/>
            <geom class="calf"/>
            <geom name="front_right_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_left_hip" pos="-0.19 0.05 0">
        <joint name="rear_left_hip" class="hip"/>
        <geom type="cylinder" fromto="0 0.03 0 0 0.08 0" size="0.045" mass="0.7"/>
        <body name="rear_left_thigh" pos="0 0.095 0">
          <joint name="rear_left_thigh" class="thigh"/>
          <geom class="motor"/>
          <geom class="thigh"/>
          <body name="rear_left_calf" pos="0 0 -0.21">
            <joint name="rear_left_calf" class="calf"/>
            <geom class="calf"/>
            <geom name="rear_left_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rear_right_hip" pos="-0.19 -0.05 0">
        <joint name="rear_right_hip" class="hip"/>
        <geom type="cylinder" fromto="0 -0.03 0 0 -0.08 0" size="0.045" mass="0.7"/>
        <body name="rear_right_thigh" pos="0 -0.095 0">
          <joint name="rear_right_thigh" class="thigh"/>
          <geom class="motor"/>
          <geom class="thigh"/>
          <body name="rear_right_calf" pos="0 0 -0.21">
            <joint name="rear_right_calf" class="calf"/>
            <geom class="calf"/>
            <geom name="rear_right_foot" class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <keyframe>
    <key name="home" qpos="0 0 0.315 1 0 0 0  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6"/>
  </keyframe>
</mujoco>
