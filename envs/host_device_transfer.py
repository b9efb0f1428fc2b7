"""Connects a host simulator to a GPU. A step is one copy in each direction, between buffers at fixed addresses."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from curiobench.envs.contract import RawStep, Simulator

ALIGNMENT = 16  # bytes, so that each field of a packed step can be viewed as any dtype


class HostDeviceBridge(Simulator):
    """Wraps the simulator `host` so that its inputs and outputs are tensors on `device`.

    While `is_device_only` is set, `send` and `recv` do only the device's work, which a CUDA graph can replay. The
    caller then does the host's: `dispatch_action` after each `send`, and `wait_for_step` and `upload_step` before
    each `recv`.
    """

    def __init__(self, host: Simulator, device: torch.device) -> None:
        self.host, self.device, self.actions, self.is_device_only = host, device, host.actions, False
        self.host_action = self.device_action = self.host_step = self.device_step = torch.empty(0)
        self.field_layouts: dict[str, tuple[slice, torch.dtype, torch.Size]] = {}

    def reset(self) -> Tensor:
        return self.host.reset().to(self.device)

    def set_active_envs(self, is_active: Tensor) -> None:
        self.host.set_active_envs(is_active.cpu())

    def render(self) -> Any:
        return cast(Any, self.host).render()

    def send(self, action: Tensor) -> None:
        if (action.shape, action.dtype) != (self.device_action.shape, self.device_action.dtype):
            self.host_action, self.device_action = self._allocate_buffers(action.shape, action.dtype)
        self.device_action.copy_(action)
        if not self.is_device_only:
            self.dispatch_action()

    def dispatch_action(self) -> None:
        """Copy the action to the host and send it to the simulator.

        The copy synchronises the CUDA stream, so the pinned `host_step` buffer can be overwritten afterwards.
        """
        self.host_action.copy_(self.device_action)
        self.host.send(self.host_action.clone())

    def wait_for_step(self) -> RawStep:
        """Return the simulator's step. This does not use the device, so any thread may call it."""
        return self.host.recv()

    def upload_step(self, step: RawStep) -> None:
        """Pack `step` into the pinned buffer, and start its copy to the device."""
        if not self.field_layouts:
            self._allocate_step_buffers(step)
        for name, array in self.host_fields.items():
            if name != "next_obs":
                np.copyto(array, getattr(step, name).numpy())
        done = self.host_fields["terminated"] | self.host_fields["truncated"]
        if done.any():  # elsewhere `next_obs` equals `obs`, and frames are too large to write twice
            self.host_fields["next_obs"][done] = step.next_obs.numpy()[done]
        self.device_step.copy_(self.host_step, non_blocking=True)

    def recv(self) -> RawStep:
        if not self.is_device_only:
            self.upload_step(self.wait_for_step())
        packed = self.device_step if self.is_device_only else self.device_step.clone()
        step = RawStep(**self._unpack_fields(packed))
        done = (step.terminated | step.truncated).view(*step.score.shape, *[1] * (step.obs.dim() - 2))
        return step._replace(next_obs=step.next_obs.where(done, step.obs))

    def _allocate_step_buffers(self, step: RawStep) -> None:
        offset = 0
        for name, x in zip(step._fields, step, strict=True):
            if x is not None:
                self.field_layouts[name] = slice(offset, offset + x.nbytes), x.dtype, x.shape
                offset += x.nbytes + -x.nbytes % ALIGNMENT
        self.host_step, self.device_step = self._allocate_buffers((offset,), torch.uint8)
        self.host_fields = {name: x.numpy() for name, x in self._unpack_fields(self.host_step).items()}

    def _unpack_fields(self, packed: Tensor) -> dict[str, Tensor]:
        return {
            name: packed[span].view(dtype).view(shape)
            for name, (span, dtype, shape) in self.field_layouts.items()
        }

    @torch.inference_mode(False)
    def _allocate_buffers(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return a pinned host tensor and a device tensor, both of zeros."""
        pinned = torch.zeros(shape, dtype=dtype, pin_memory=self.device.type == "cuda")
        return pinned, torch.zeros(shape, dtype=dtype, device=self.device)
