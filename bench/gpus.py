"""Detects usable GPUs in a subprocess, so that the main process holds no CUDA context."""

import ctypes
import functools
import subprocess
import sys

import msgspec

INSTALL_HINT = "install the torch build that https://pytorch.org/get-started/ gives for it"


class GpuInfo(msgspec.Struct):
    free_memory: list[int] = []  # bytes, for each GPU
    bfloat16: bool = False
    descriptions: list[str] = []  # each GPU's name and driver, for display
    problem: str | None = None  # why no GPU is usable although a driver is installed


@functools.cache
def detect_gpus() -> GpuInfo:
    """Return the usable GPUs, or the reason why there are none."""
    try:
        ctypes.CDLL("libcuda.so.1")  # without a driver, skip the slow import of torch
    except OSError:
        return GpuInfo()
    process = subprocess.run([sys.executable, "-P", "-m", __name__], capture_output=True, check=False)
    if process.returncode:
        cause = f"the GPU probe crashed with status {process.returncode}"
        return GpuInfo(problem=f"{cause}: check the driver, or {INSTALL_HINT}")
    return msgspec.json.decode(process.stdout.splitlines()[-1], type=GpuInfo)


def has_kernels(architectures: list[str], capability: tuple[int, int]) -> bool:
    """Return whether a torch build for `architectures` runs on a GPU of compute `capability`.

    A binary (`sm_`) also runs on later GPUs of its major version, and PTX (`compute_`) on every later GPU.
    """
    for name in architectures:
        kind, _, number = name.partition("_")
        version = divmod(int(number.rstrip("af")), 10)
        if version <= capability and (kind == "compute" or version[0] == capability[0]):
            return True
    return False


def _describe_driver() -> str:
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return f"with a driver for CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def _probe_gpus() -> GpuInfo:
    """Run a kernel on each GPU in this process, and return their properties or the first problem."""
    import torch

    torch_build = f"torch {torch.__version__}"
    if torch.version.cuda is None:
        return GpuInfo(problem=f"there is a GPU driver, but {torch_build} has no CUDA: {INSTALL_HINT}")
    try:
        device_indices = range(torch.cuda.device_count())
        for index in device_indices:
            if not has_kernels(torch.cuda.get_arch_list(), torch.cuda.get_device_capability(index)):
                name = torch.cuda.get_device_name(index)
                return GpuInfo(problem=f"{torch_build} has no kernels for the {name}: {INSTALL_HINT}")
            torch.ones(1, device=index).add_(1).cpu()
        return GpuInfo(
            [torch.cuda.mem_get_info(index)[0] for index in device_indices],
            all(torch.cuda.get_device_capability(index) >= (8, 0) for index in device_indices),
            [f"{torch.cuda.get_device_name(index)}, {_describe_driver()}" for index in device_indices],
        )
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        return GpuInfo(
            problem=f"{torch_build} cannot use the GPU ({cause}): update the driver, or {INSTALL_HINT}"
        )


if __name__ == "__main__":
    print(msgspec.json.encode(_probe_gpus()).decode())
