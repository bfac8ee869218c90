<?xml version="1.0" encoding="UTF-8"?>
<!-- Fast DDS's own 512 kB segment drops camera frames. The size counts on the publisher's side.
     Shared memory for processes on this machine, and UDP for those on others. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_frames</transport_id>
      <type>SHM</type>
      <segment_size>67108864</segment_size>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>udp</transport_id>
      <type>UDPv4</type>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="usp_ros" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_frames</transport_id>
        <transport_id>udp</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
</profiles>
