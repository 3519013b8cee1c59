"""An env whose settings are variables of its module, as in many scripts."""

from dataclasses import dataclass

from tests.toys import Counter

PRICE = 1


@dataclass
class Tariff:
    fee: float = 0


TARIFF = Tariff()


class Plant(Counter):
    bonus = 0

    def __init__(self, tariff=TARIFF):
        super().__init__(length=1)
        self.tariff = tariff

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, PRICE + self.bonus - self.tariff.fee, *rest
