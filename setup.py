"""Builds cibext._C with CMake and ninja. Everything else about the package is in pyproject.toml."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        jobs = ["--parallel", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        # A new folder each time: a kept CMake cache would remember an earlier compiler or a deleted build environment.
        with tempfile.TemporaryDirectory() as folder:
            options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={target.parent}"]
            subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", folder, "-G", "Ninja", *options], check=True)
            subprocess.run(["cmake", "--build", folder, *jobs], check=True)


setup(ext_modules=[Extension("cibext._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
