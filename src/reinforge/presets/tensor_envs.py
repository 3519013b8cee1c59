"""Gymnasium's classic control tasks as tensor envs. They follow the same equations, in float32."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from reinforge.capture import Noise
from reinforge.envs.tensor.env import TensorEnv

State = dict[str, Tensor]


def _symmetric_box(*high: float) -> Box:
    return Box(-np.array(high, np.float32), np.array(high, np.float32))


def _wrapped(angle: Tensor) -> Tensor:
    """Returns the same angle between -pi and pi."""
    return angle - 2 * math.pi * (angle / (2 * math.pi) + 0.5).floor()


class CartPole(TensorEnv):
    """CartPole-v1 (Barto et al. 1983): push a cart left or right to keep its pole upright."""

    observation_space = _symmetric_box(4.8, np.inf, math.radians(24), np.inf)
    action_space = Discrete(2)
    max_steps = 500

    def initial_state(self, count: int, noise: Noise) -> State:
        return {"physics": 0.1 * noise.uniform((count, 4)) - 0.05}

    def transition(self, state: State, action: Tensor, noise: Noise) -> tuple[State, Tensor, Tensor]:
        gravity = 9.8
        pole_mass = 0.1
        total_mass = 1.1
        half_length = 0.5
        seconds = 0.02
        _, velocity, angle, spin = state["physics"].unbind(1)
        sin = angle.sin()
        cos = angle.cos()
        force = 20.0 * action - 10
        push = (force + pole_mass * half_length * spin.square() * sin) / total_mass
        turning = (gravity * sin - cos * push) / (half_length * (4 / 3 - pole_mass / total_mass * cos.square()))
        acceleration = push - pole_mass * half_length / total_mass * turning * cos
        physics = state["physics"] + seconds * torch.stack([velocity, acceleration, spin, turning], 1)
        fell = (physics[:, 0].abs() > 2.4) | (physics[:, 2].abs() > math.radians(12))
        return {"physics": physics}, torch.ones_like(angle), fell

    def observe(self, state: State) -> Tensor:
        return state["physics"]


class Pendulum(TensorEnv):
    """Pendulum-v1: swing a pendulum up with a weak motor, and hold it there."""

    observation_space = _symmetric_box(1, 1, 8)
    action_space = _symmetric_box(2)
    max_steps = 200

    def __init__(self, gravity: float = 10.0) -> None:
        self.gravity = gravity

    def initial_state(self, count: int, noise: Noise) -> State:
        angle, spin = (2 * noise.uniform((2, count)) - 1).unbind()
        return {"angle": math.pi * angle, "spin": spin}

    def transition(self, state: State, action: Tensor, noise: Noise) -> tuple[State, Tensor, Tensor]:
        angle = state["angle"]
        spin = state["spin"]
        torque = action[:, 0]
        seconds = 0.05
        cost = _wrapped(angle).square() + 0.1 * spin.square() + 0.001 * torque.square()
        spin = (spin + seconds * (1.5 * self.gravity * angle.sin() + 3 * torque)).clamp(-8, 8)
        return {"angle": angle + seconds * spin, "spin": spin}, -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observe(self, state: State) -> Tensor:
        return torch.stack([state["angle"].cos(), state["angle"].sin(), state["spin"]], 1)


class Acrobot(TensorEnv):
    """Acrobot-v1 (Sutton 1996): swing a chain of two links above a line, with a motor only between the links."""

    observation_space = _symmetric_box(1, 1, 1, 1, 4 * math.pi, 9 * math.pi)
    action_space = Discrete(3)
    max_steps = 500

    def initial_state(self, count: int, noise: Noise) -> State:
        return {"physics": 0.2 * noise.uniform((count, 4)) - 0.1}

    def _derivative(self, physics: Tensor, torque: Tensor) -> Tensor:
        """The equations of motion, for links of unit mass, length and inertia with their mass at the middle."""
        upper, lower, upper_spin, lower_spin = physics.unbind(1)
        sin = lower.sin()
        cos = lower.cos()
        inertia = 3.5 + cos
        coupling = 1.25 + 0.5 * cos
        lower_force = 4.9 * (upper + lower).sin()
        upper_force = 14.7 * upper.sin() + lower_force - sin * lower_spin * (0.5 * lower_spin + upper_spin)
        drive = torque + coupling / inertia * upper_force - 0.5 * upper_spin.square() * sin - lower_force
        lower_turning = drive / (1.25 - coupling.square() / inertia)
        upper_turning = -(coupling * lower_turning + upper_force) / inertia
        return torch.stack([upper_spin, lower_spin, upper_turning, lower_turning], 1)

    def transition(self, state: State, action: Tensor, noise: Noise) -> tuple[State, Tensor, Tensor]:
        physics = state["physics"]
        torque = action - 1.0
        seconds = 0.2
        # This is one step of the fourth-order Runge-Kutta method.
        slopes = [self._derivative(physics, torque)]
        for fraction in (0.5, 0.5, 1):
            slopes.append(self._derivative(physics + fraction * seconds * slopes[-1], torque))
        physics = physics + seconds / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        upper, lower = _wrapped(physics[:, :2]).unbind(1)
        spins = physics[:, 2].clamp(-4 * math.pi, 4 * math.pi), physics[:, 3].clamp(-9 * math.pi, 9 * math.pi)
        reached = -upper.cos() - (upper + lower).cos() > 1
        return {"physics": torch.stack([upper, lower, *spins], 1)}, reached.float() - 1, reached

    def observe(self, state: State) -> Tensor:
        upper, lower, upper_spin, lower_spin = state["physics"].unbind(1)
        return torch.stack([upper.cos(), upper.sin(), lower.cos(), lower.sin(), upper_spin, lower_spin], 1)
