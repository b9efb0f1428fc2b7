import pytest

from curiobench.bench import gpus

WHEEL_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "compute_120"]


@pytest.mark.parametrize(
    ("capability", "expected"),
    [((7, 0), False), ((7, 5), True), ((8, 9), True), ((9, 0), True), ((11, 0), False), ((13, 0), True)],
)
def test_has_kernels_needs_same_major_binary_or_earlier_ptx(capability, expected):
    assert gpus.has_kernels(WHEEL_ARCHITECTURES, capability) == expected


def test_unusable_gpu_warns_once_or_fails_if_required(cli, monkeypatch):
    monkeypatch.setattr(gpus, "detect_gpus", lambda: gpus.GpuInfo(problem="the driver is too old"))
    result = cli("train a2c cartpole --dry-run")
    assert (result.status, result.err.count("Training on the CPU, since the driver is too old")) == (0, 1)
    result = cli("train a2c cartpole --dry-run --device cuda")
    assert (result.status, result.err) == (2, "curiobench: the driver is too old\n")
