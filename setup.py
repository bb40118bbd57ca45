"""Builds `_rckernels`: pybind11 alone, so that it needs no torch to build and survives a torch upgrade.

Under csrc/, `*.simd.cpp` is compiled once for each instruction set, `*.cu` when nvcc is found, and the rest once.
"""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext

CSRC = Path("csrc")
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
COMMON = ["-O3", "-g0", "-std=c++17", "-fvisibility=hidden", "-fno-math-errno", *OPENMP]

# Keep in step with csrc/isa.h. The baseline links first, so shared inline code never needs a wider set.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi2"]
    INSTRUCTION_SETS["avx2"] = AVX2
    INSTRUCTION_SETS["avx512"] = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

# Machine code for Hopper, and PTX that the driver compiles for every other card from Turing on.
GPU_TARGETS = ["-gencode=arch=compute_90,code=sm_90", "-gencode=arch=compute_75,code=compute_75"]


def find_nvcc() -> str | None:
    """The CUDA compiler, unless RCKERNELS_CUDA=0 turns it off."""
    return None if os.environ.get("RCKERNELS_CUDA") == "0" else shutil.which("nvcc")


def find_cuda_library_directories(nvcc: str) -> list[str]:
    """Ask nvcc where its runtime is, since the nvcc on PATH may be a wrapper."""
    plan = subprocess.run([nvcc, "--dryrun", "x.o"], capture_output=True, text=True, check=True).stderr
    line = next(line for line in plan.splitlines() if "LIBRARIES=" in line)
    return [word.strip('"').removeprefix("-L") for word in line.split("=", 1)[1].split()]


class BuildKernels(build_ext):
    def build_extension(self, ext: Pybind11Extension) -> None:
        nvcc = find_nvcc()
        includes = [f"-I{directory}" for directory in (CSRC, *ext.include_dirs, *self.include_dirs)]
        cxx = [*self.compiler.compiler_cxx, *COMMON, "-fPIC", *includes, *(["-DRCK_CUDA"] if nvcc else [])]
        simd = sorted(CSRC.rglob("*.simd.cpp"))
        jobs = [(source, "cpu", cxx) for source in sorted(CSRC.rglob("*.cpp")) if source not in simd]
        for isa, flags in INSTRUCTION_SETS.items():
            jobs += [(source, isa, [*cxx, *flags, f"-DRCK_ISA={isa}"]) for source in simd]
        if nvcc:
            cuda = [nvcc, "-O3", "-std=c++17", "-Xcompiler=-fPIC,-fvisibility=hidden", *GPU_TARGETS, *includes]
            jobs += [(source, "cuda", [*cuda, "-DRCK_CUDA"]) for source in sorted(CSRC.rglob("*.cu"))]
        directory = Path(self.build_temp, "cuda" if nvcc else "cpu")
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(lambda job: self.compile_object(directory, *job), jobs))
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(ext.name),
            libraries=["cudart_static", "dl", "rt", "pthread"] if nvcc else [],
            library_dirs=find_cuda_library_directories(nvcc) if nvcc else [],
            extra_postargs=OPENMP,
            target_lang="c++",
        )

    def compile_object(self, directory: Path, source: Path, variant: str, command: list[str]) -> str:
        target = directory / f"{source}.{variant}.o"
        inputs = [source, Path(__file__), *CSRC.rglob("*.h")]
        if self.force or not target.exists() or any(p.stat().st_mtime > target.stat().st_mtime for p in inputs):
            target.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run([*command, "-c", str(source), "-o", str(target)], check=True)
        return str(target)


setup(ext_modules=[Pybind11Extension("_rckernels", ["csrc/module.cpp"])], cmdclass={"build_ext": BuildKernels})
