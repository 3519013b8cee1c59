"""A site with solar panels and a battery, and the rule that runs it today."""

from typing import Any

import gymnasium as gym
import numpy as np

from reinforge.spaces.leaves import Array

CAPACITY = 40.0
"""The battery's size, in kWh."""
POWER = 12.0
"""The most that the battery takes or gives, in kW."""
CONNECTION = 14.0
"""The power that the site may draw from the grid, in kW."""
_EFFICIENCY = 0.95
_WEAR = 0.01
_FEED_IN = 0.04
_HOURS = 72


def _bump(hours: Array, at: float, width: float) -> Array:
    return np.asarray(np.exp(-(((hours % 24 - at) / width) ** 2)))


class Site(gym.Env[Any, Any]):
    """Each hour, choose the battery's power in kW: above 0 to charge. An episode lasts three days.

    The reward is the money that this saves against having no battery. `overload` in the info is the energy, in kWh,
    that the site drew beyond its connection.
    """

    action_space = gym.spaces.Box(-POWER, POWER, (1,))
    observation_space = gym.spaces.Box(-100, 100, (5,))
    """The charge in kWh, the load less the solar power in kW, the price of a kWh, and the hour as sine and cosine."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        random = self.np_random
        hours = np.arange(_HOURS + 1)
        days = hours // 24
        sun = 18 * random.uniform(0.1, 1, 4)[days] * _bump(hours, 12.5, 3)
        load = 5 + 5 * _bump(hours, 8, 1.5) + random.uniform(7, 13, 4)[days] * _bump(hours, 20, 2)
        self._demand = load + random.normal(0, 1, len(hours)) - sun
        tariff = 0.12 + 0.2 * _bump(hours, 8, 2) + 0.3 * _bump(hours, 18, 2.5)
        self._price = tariff * random.lognormal(0, 0.2, len(hours))
        self._charge = random.uniform(0, CAPACITY / 2)
        self._hour = 0
        return self._observe(), {}

    def _observe(self) -> Array:
        hour = self._hour
        angle = 2 * np.pi * hour / 24
        return np.array([self._charge, self._demand[hour], self._price[hour], np.sin(angle), np.cos(angle)], np.float32)

    def _bill(self, drawn: float) -> float:
        """Power that is fed into the grid earns little."""
        return float(drawn * (self._price[self._hour] if drawn > 0 else _FEED_IN))

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        power = float(action[0])
        if power > 0:
            power = min(power, (CAPACITY - self._charge) / _EFFICIENCY)
            self._charge += power * _EFFICIENCY
        else:
            power = max(power, -self._charge * _EFFICIENCY)
            self._charge += power / _EFFICIENCY
        demand = float(self._demand[self._hour])
        saved = self._bill(demand) - self._bill(demand + power) - _WEAR * abs(power)
        overload = max(demand + power - CONNECTION, 0.0)
        self._hour += 1
        return self._observe(), saved, False, self._hour == _HOURS, {"overload": overload}


def rule(observation: Array) -> list[float]:
    """Shaves peaks, stores spare sun, charges while power is cheap, and covers the load while it is dear."""
    charge, demand, price = observation[:3]
    if demand < 0 or (price > 0.25 and charge > 8):
        power = -demand
    elif price < 0.16 and charge < 30:
        power = POWER
    else:
        power = 0
    return [min(max(power, -POWER), POWER, CONNECTION - demand)]
