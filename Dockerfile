# ROS 2 Jazzy with CUDA, for x86-64. torch's wheels bring the CUDA libraries, and the host brings the driver.
# docs/vehicle.md has the commands.
FROM ros:jazzy-ros-base

SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /ws

# ROS's repository keeps only the newest build of each package, so no version can be pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv ros-jazzy-cv-bridge ros-jazzy-vision-msgs \
    && rm -rf /var/lib/apt/lists/*

COPY requirements.txt constraints-numpy1.txt /tmp/
RUN python3 -m venv --system-site-packages /opt/usp-venv \
    && /opt/usp-venv/bin/pip install --no-cache-dir -r /tmp/requirements.txt -c /tmp/constraints-numpy1.txt

COPY . src/usp_ros
# hadolint ignore=SC1091
RUN source /opt/ros/jazzy/setup.bash \
    && colcon build --packages-select usp_ros --cmake-args -DBUILD_TESTING=OFF \
    && rm -rf build log \
    && sed -i 's|^exec |source /ws/install/setup.bash\nexec |' /ros_entrypoint.sh

ENV PATH=/opt/usp-venv/bin:/ws/install/usp_ros/lib/usp_ros:$PATH \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["ros2", "launch", "usp_ros", "usp.launch.py"]
