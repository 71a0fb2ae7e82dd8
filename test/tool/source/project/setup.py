import os
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, setup


class NativeDistribution(Distribution):
    def has_ext_modules(self):
        return True


if "bdist_wheel" in sys.argv:
    # As in PyTorch, a build folder that is already configured ignores the environment.
    if not Path("build/build.ninja").exists():
        subprocess.run(["cmake", "-B", "build", "--install-prefix", Path.cwd()], check=True)
    subprocess.run(["cmake", "--build", "build", "--target", "install"], check=True)

setup(
    name="torch",
    version=os.environ["PYTORCH_BUILD_VERSION"],
    packages=["torch", "torch.fx"],
    package_data={"torch": ["lib/*.so"]},
    distclass=NativeDistribution,
)
