"""The optional C module. If it fails to build, the install goes on, and slower paths are used."""

import os
from glob import glob

from setuptools import Extension, setup

# A fused multiply-add would round differently from NumPy.
POSIX_FLAGS = ["-O3", "-fvisibility=hidden", "-ffp-contract=off"]

setup(
    ext_modules=[
        Extension(
            "formatbench.core._native",
            sources=sorted(glob("bench/formatbench/core/native/*.c")),
            depends=glob("bench/formatbench/core/native/*.h"),
            extra_compile_args=POSIX_FLAGS if os.name == "posix" else [],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp314"}},
)
