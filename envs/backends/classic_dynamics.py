"""Classic control as pure tensor functions, following Gymnasium's equations.

A state is a sequence of tensors, one per coordinate. Continuous actions are in [-1, 1].
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

State = Sequence[Tensor]
Transition = tuple[State, Tensor, Tensor]  # the next state, the reward, and whether it is terminal


class Dynamics(NamedTuple):
    step: Callable[[State, Tensor], Transition]
    compute_obs: Callable[[State], State]
    actions: int
    start_low: tuple[float, ...]  # episodes start uniformly within these bounds
    start_high: tuple[float, ...]


def step_cartpole(state: State, action: Tensor) -> Transition:
    gravity, pole_mass, total_mass, half_length, dt = 9.8, 0.1, 1.1, 0.5, 0.02
    pole_mass_length = pole_mass * half_length / total_mass  # divided by the total mass, unlike Gymnasium's
    x, velocity, angle, angular_velocity = state
    sin, cos = angle.sin(), angle.cos()
    force_term = torch.where(action == 1, 10 / total_mass, -10 / total_mass)
    force_term = force_term.addcmul(angular_velocity * angular_velocity, sin, value=pole_mass_length)
    inertia = half_length * 4 / 3 - pole_mass_length * cos * cos
    angular_acceleration = (gravity * sin - cos * force_term) / inertia
    acceleration = force_term.addcmul(angular_acceleration, cos, value=-pole_mass_length)
    derivatives = velocity, acceleration, angular_velocity, angular_acceleration
    x, velocity, angle, angular_velocity = (
        value.add(derivative, alpha=dt) for value, derivative in zip(state, derivatives, strict=True)
    )
    terminated = (x.abs() > 2.4) | (angle.abs() > math.radians(12))
    return (x, velocity, angle, angular_velocity), torch.ones_like(x), terminated


def _integrate_car(state: State, engine_acceleration: Tensor) -> State:
    """Return the mountain car's position and velocity after one step of `engine_acceleration` and gravity."""
    position, velocity = state
    velocity = (velocity + engine_acceleration - 0.0025 * (3 * position).cos()).clamp(-0.07, 0.07)
    position = (position + velocity).clamp(-1.2, 0.6)
    return position, velocity.masked_fill((position <= -1.2) & (velocity < 0), 0)


def step_mountain_car(state: State, action: Tensor) -> Transition:
    position, velocity = _integrate_car(state, (action - 1) * 0.001)
    return (position, velocity), torch.full_like(position, -1), (position >= 0.5) & (velocity >= 0)


def step_mountain_car_continuous(state: State, action: Tensor) -> Transition:
    force = action[..., 0]
    position, velocity = _integrate_car(state, force * 0.0015)
    terminated = (position >= 0.45) & (velocity >= 0)
    return (position, velocity), 100 * terminated - 0.1 * force * force, terminated


def _wrap_angle(angle: Tensor) -> Tensor:
    """Return `angle` wrapped to [-pi, pi)."""
    return (angle + math.pi) % math.tau - math.pi


def step_pendulum(state: State, action: Tensor) -> Transition:
    angle, angular_velocity = state
    torque = 2 * action[..., 0]
    cost = _wrap_angle(angle).square() + 0.1 * angular_velocity * angular_velocity + 0.001 * torque * torque
    angular_velocity = (angular_velocity + (15 * angle.sin() + 3 * torque) * 0.05).clamp(-8, 8)
    next_state = angle + angular_velocity * 0.05, angular_velocity
    return next_state, -cost, torch.zeros_like(angle, dtype=torch.bool)


def _compute_acrobot_derivatives(state: Tensor, torque: Tensor) -> Tensor:
    """Return the time derivative of `state` under `torque`.

    These are Sutton and Barto's equations, with unit masses, lengths and moments of inertia multiplied out.
    """
    theta1, theta2, dtheta1, dtheta2 = state.unbind()
    sin, cos = theta2.sin(), theta2.cos()
    d1, d2 = 3.5 + cos, 1.25 + 0.5 * cos
    phi2 = 4.9 * (theta1 + theta2).sin()
    phi1 = 14.7 * theta1.sin() + phi2 - (0.5 * dtheta2 + dtheta1) * dtheta2 * sin
    ddtheta2 = (torque + d2 / d1 * phi1 - 0.5 * dtheta1.square() * sin - phi2) / (1.25 - d2 * d2 / d1)
    return torch.stack([dtheta1, dtheta2, -(d2 * ddtheta2 + phi1) / d1, ddtheta2])


def step_acrobot(state: State, action: Tensor) -> Transition:
    dt, y0, torque = 0.2, torch.stack(list(state)), action - 1.0
    k1 = _compute_acrobot_derivatives(y0, torque)  # fourth-order Runge-Kutta
    k2 = _compute_acrobot_derivatives(y0 + dt / 2 * k1, torque)
    k3 = _compute_acrobot_derivatives(y0 + dt / 2 * k2, torque)
    k4 = _compute_acrobot_derivatives(y0 + dt * k3, torque)
    theta1, theta2, dtheta1, dtheta2 = (y0 + dt / 6 * (k1 + 2 * (k2 + k3) + k4)).unbind()
    terminated = theta1.cos() + (theta1 + theta2).cos() < -1
    velocities = dtheta1.clamp(-4 * math.pi, 4 * math.pi), dtheta2.clamp(-9 * math.pi, 9 * math.pi)
    next_state = _wrap_angle(theta1), _wrap_angle(theta2), *velocities
    return next_state, terminated.to(theta2.dtype) - 1, terminated


def _make_obs_function(angle_count: int) -> Callable[[State], State]:
    """Return a function that replaces each of a state's first `angle_count` coordinates with its cosine and sine."""
    return lambda state: [
        *(part for angle in state[:angle_count] for part in (angle.cos(), angle.sin())),
        *state[angle_count:],
    ]


DYNAMICS = {
    "CartPole": Dynamics(step_cartpole, _make_obs_function(0), 2, (-0.05,) * 4, (0.05,) * 4),
    "MountainCar": Dynamics(step_mountain_car, _make_obs_function(0), 3, (-0.6, 0), (-0.4, 0)),
    "MountainCarContinuous": Dynamics(
        step_mountain_car_continuous, _make_obs_function(0), 1, (-0.6, 0), (-0.4, 0)
    ),
    "Pendulum": Dynamics(step_pendulum, _make_obs_function(1), 1, (-math.pi, -1), (math.pi, 1)),
    "Acrobot": Dynamics(step_acrobot, _make_obs_function(2), 3, (-0.1,) * 4, (0.1,) * 4),
}
