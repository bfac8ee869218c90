"""Build the CMake project that colcon builds, so that pip gets the compiled messages too."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import ament_package
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class BuildMessages(build_ext):
    def run(self) -> None:
        # Always a fresh folder: a cached one would name the build environment of an earlier run.
        stage = Path(self.build_temp).resolve() / "stage"
        shutil.rmtree(stage, ignore_errors=True)
        with tempfile.TemporaryDirectory() as build:
            self.compile(build, stage)
        generated = stage / "python" / "usp_ros"
        package = (ROOT if self.editable_mode else Path(self.build_lib)) / "usp_ros"
        shutil.copytree(generated / "msg", package / "msg", dirs_exist_ok=True)
        for library in generated.glob("*.so"):
            shutil.copy(library, package)
        shipped = [*stage.glob("lib/*.so"), *stage.glob("lib/usp_ros/*"), *stage.glob("share/**/*")]
        self.distribution.data_files = [
            (str(path.parent.relative_to(stage)), [os.path.relpath(path)]) for path in shipped if path.is_file()
        ]
        if self.editable_mode:  # which would otherwise skip the data files
            self.distribution.get_command_obj("install_data").data_files = self.distribution.data_files
            self.run_command("install_data")

    def compile(self, build: str, stage: Path) -> None:
        site_packages = Path(ament_package.__file__).parents[1]
        prefix = site_packages.parents[2]
        libraries = os.pathsep.join(map(str, [prefix / "lib", *site_packages.glob("ros_*.libs")]))
        environment = os.environ | {
            "AMENT_PREFIX_PATH": str(prefix),
            "CMAKE_PREFIX_PATH": str(prefix),
            "LD_LIBRARY_PATH": libraries,
        }
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_INSTALL_PREFIX": stage,
            "PYTHON_INSTALL_DIR": "python",
            "Python3_EXECUTABLE": sys.executable,
            "BUILD_TESTING": "OFF",
        }
        for arguments in (
            ["-S", str(ROOT), "-B", build, *(f"-D{name}={value}" for name, value in options.items())],
            ["--build", build, "--parallel", str(os.cpu_count()), "--target", "install"],
        ):
            subprocess.run(["cmake", *arguments], check=True, env=environment)


setup(
    ext_modules=[Extension("usp_ros.messages", [])],
    # A placeholder, so that setuptools plans to install data; BuildMessages lists the rest.
    data_files=[("share/usp_ros", ["package.xml"])],
    cmdclass={"build_ext": BuildMessages},
)
