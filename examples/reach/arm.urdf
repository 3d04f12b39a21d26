<?xml version="1.0"?>
<robot name="arm">
  <link name="stand">
    <collision><origin xyz="0 0 0.15"/><geometry><cylinder radius="0.04" length="0.2"/></geometry></collision>
  </link>
  <link name="turret">
    <inertial><mass value="0.5"/><inertia ixx="0.001" iyy="0.001" izz="0.001" ixy="0" ixz="0" iyz="0"/></inertial>
  </link>
  <link name="upper_arm">
    <inertial>
      <origin xyz="0.15 0 0"/><mass value="0.6"/>
      <inertia ixx="0.0002" iyy="0.005" izz="0.005" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision><origin xyz="0.17 0 0"/><geometry><box size="0.22 0.04 0.04"/></geometry></collision>
  </link>
  <link name="forearm">
    <inertial>
      <origin xyz="0.12 0 0"/><mass value="0.4"/>
      <inertia ixx="0.0001" iyy="0.002" izz="0.002" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision><origin xyz="0.125 0 0"/><geometry><box size="0.25 0.03 0.03"/></geometry></collision>
  </link>
  <link name="tip"/>
  <joint name="pan" type="revolute">
    <parent link="stand"/><child link="turret"/><origin xyz="0 0 0.3"/><axis xyz="0 0 1"/>
    <limit lower="-2" upper="2" effort="20" velocity="6"/>
  </joint>
  <joint name="shoulder" type="revolute">
    <parent link="turret"/><child link="upper_arm"/><axis xyz="0 1 0"/>
    <limit lower="-2" upper="0.5" effort="20" velocity="6"/>
  </joint>
  <joint name="elbow" type="revolute">
    <parent link="upper_arm"/><child link="forearm"/><origin xyz="0.3 0 0"/><axis xyz="0 1 0"/>
    <limit lower="0" upper="2.6" effort="10" velocity="6"/>
  </joint>
  <joint name="wrist" type="fixed">
    <parent link="forearm"/><child link="tip"/><origin xyz="0.25 0 0"/>
  </joint>
</robot>
