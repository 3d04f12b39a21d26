<!-- A hand with its palm up, and four fingers of four joints around it. It collides only with the object. -->
<mujoco model="hand">
  <compiler angle="radian"/>
  <size memory="200K"/>
  <option tolerance="1e-5"><flag island="disable"/></option>
  <default>
    <joint axis="0 -1 0" range="-0.2 1.6" armature="0.002" damping="0.01" actuatorfrcrange="-0.7 0.7"/>
    <geom type="capsule" size="0.011" contype="0" conaffinity="2" mass="0.04" rgba="0.1 0.45 0.7 1"/>
    <default class="spread"><joint axis="1 0 0" range="-0.6 0.6"/></default>
    <default class="base"><joint range="-0.3 1.5"/></default>
    <default class="knuckle"><geom type="sphere" size="0.014" conaffinity="0" rgba="0.25 0.27 0.3 1"/></default>
    <default class="proximal"><geom fromto="0 0 0 0.045 0 0" conaffinity="0"/></default>
    <default class="middle"><geom fromto="0 0 0 0.04 0 0"/></default>
    <default class="tip"><geom fromto="0 0 0 0.035 0 0" rgba="0.25 0.27 0.3 1"/></default>
  </default>
  <worldbody>
    <body name="palm" pos="0 0 0.2">
      <geom type="capsule" fromto="0 0 -0.03 0 0 -0.19" size="0.025" conaffinity="0" rgba="0.25 0.27 0.3 1"/>
      <geom type="box" size="0.04 0.04 0.012" mass="0.4"/>
      <body name="index_knuckle" pos="0.045 0 0" euler="0 0 0">
        <joint name="index_spread" class="spread"/>
        <geom class="knuckle"/>
        <body name="index_proximal">
          <joint name="index_base" class="base"/>
          <geom class="proximal"/>
          <body name="index_middle" pos="0.045 0 0">
            <joint name="index_middle"/>
            <geom class="middle"/>
            <body name="index_tip" pos="0.04 0 0">
              <joint name="index_tip"/>
              <geom class="tip"/>
            </body>
          </body>
        </body>
      </body>
      <body name="middle_knuckle" pos="0 0.045 0" euler="0 0 1.5708">
        <joint name="middle_spread" class="spread"/>
        <geom class="knuckle"/>
        <body name="middle_proximal">
          <joint name="middle_base" class="base"/>
          <geom class="proximal"/>
          <body name="middle_middle" pos="0.045 0 0">
            <joint name="middle_middle"/>
            <geom class="middle"/>
            <body name="middle_tip" pos="0.04 0 0">
              <joint name="middle_tip"/>
              <geom class="tip"/>
            </body>
          </body>
        </body>
      </body>
      <body name="ring_knuckle" pos="-0.045 0 0" euler="0 0 3.1416">
        <joint name="ring_spread" class="spread"/>
        <geom class="knuckle"/>
        <body name="ring_proximal">
          <joint name="ring_base" class="base"/>
          <geom class="proximal"/>
          <body name="ring_middle" pos="0.045 0 0">
            <joint name="ring_middle"/>
            <geom class="middle"/>
            <body name="ring_tip" pos="0.04 0 0">
              <joint name="ring_tip"/>
              <geom class="tip"/>
            </body>
          </body>
        </body>
      </body>
      <body name="thumb_knuckle" pos="0 -0.045 0" euler="0 0 -1.5708">
        <joint name="thumb_spread" class="spread"/>
        <geom class="knuckle"/>
        <body name="thumb_proximal">
          <joint name="thumb_base" class="base"/>
          <geom class="proximal"/>
          <body name="thumb_middle" pos="0.045 0 0">
            <joint name="thumb_middle"/>
            <geom class="middle"/>
            <body name="thumb_tip" pos="0.04 0 0">
              <joint name="thumb_tip"/>
              <geom class="tip"/>
            </body>
          </body>
        </body>
      </body>
    </body>
    <body name="object" pos="0 0 0.25">
      <freejoint/>
      <geom type="sphere" size="0.038" mass="0.08" contype="2" conaffinity="0" rgba="0.9 0.5 0.1 1"/>
      <geom fromto="-0.036 0 0.008 0.036 0 0.008" size="0.006" mass="0" conaffinity="0" rgba="1 1 1 1"/>
      <geom type="box" size="0.026 0.004 0.004" pos="0 0 0.033" mass="0" conaffinity="0" rgba="1 1 1 1"/>
    </body>
  </worldbody>
  <keyframe>
    <key name="home" qpos="0 0.75 1.2 0.9  0 0.75 1.2 0.9  0 0.75 1.2 0.9  0 0.75 1.2 0.9  0 0 0.25 1 0 0 0"/>
  </keyframe>
</mujoco>
