"""Four envs as a practitioner would write them: in the problem's own units, with nothing scaled.

None of them ends by itself, so each needs a time limit.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Info = dict[str, Any]


class Inventory(gym.Env):
    """Each day, order 0 to 7 pallets, which can be sold from the day after next. Unmet demand is lost.

    The observation is the units in stock, the units due tomorrow, the day of the week and the product's mean
    daily demand, which differs between episodes. The reward is in dollars.
    """

    PALLET = 400
    WAREHOUSE = 8_000
    WEEKDAY_FACTOR = (0.7, 0.7, 0.8, 0.9, 1.3, 1.7, 0.9)
    DEMAND_SHAPE = 16
    MARGIN, HOLDING_COST = 4.0, 0.6

    def __init__(self) -> None:
        high = np.array([self.WAREHOUSE, 7 * self.PALLET, 6, 2_000], np.float32)
        self.observation_space = spaces.Box(np.zeros_like(high), high)
        self.action_space = spaces.Discrete(8)

    def _observe(self) -> np.ndarray:
        return np.array([self.stock, self.due, self.weekday, self.forecast], np.float32)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.stock, self.due = int(self.np_random.integers(1_000, 3_000)), 0
        self.weekday = int(self.np_random.integers(7))
        self.forecast = self.np_random.uniform(300, 2_000)
        return self._observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        mean = self.forecast * self.WEEKDAY_FACTOR[self.weekday]
        sold = min(self.stock, round(self.np_random.gamma(self.DEMAND_SHAPE, mean / self.DEMAND_SHAPE)))
        self.stock -= sold
        profit = self.MARGIN * sold - self.HOLDING_COST * self.stock
        self.stock = min(self.stock + self.due, self.WAREHOUSE)
        self.due = int(action) * self.PALLET
        self.weekday = (self.weekday + 1) % 7
        return self._observe(), profit, False, False, {}


class Battery(gym.Env):
    """Each hour, idle (0), buy (1) or sell (2) a megawatt hour. The price drifts around a daily curve.

    The observation is a Dict in watt hours, so the charge is in the millions and the price near 0.0001. The
    reward is in euros.
    """

    STEP_WH, CAPACITY_WH = 1_000_000, 4_000_000
    EFFICIENCY = 0.9
    #: Euros a megawatt hour.
    MORNING = (62, 55, 50, 48, 50, 60, 85, 112, 120, 100, 78, 60)
    AFTERNOON = (48, 42, 45, 58, 82, 118, 145, 150, 128, 102, 84, 70)
    CURVE = MORNING + AFTERNOON
    PERSISTENCE, SHOCK, MAX_OFFSET = 0.8, 12.0, 60.0

    def __init__(self) -> None:
        self.observation_space = spaces.Dict(
            charge_wh=spaces.Box(0, self.CAPACITY_WH, (1,)),
            eur_per_wh=spaces.Box(-1e-4, 3e-4, (1,)),
            hour=spaces.Discrete(24),
        )
        self.action_space = spaces.Discrete(3)

    @classmethod
    def trade(cls, charge: int, price: float, action: int) -> tuple[int, float]:
        """The new charge and the income. A full battery buys nothing, and an empty one sells nothing."""
        if action == 1 and charge < cls.CAPACITY_WH:
            return charge + cls.STEP_WH, -price
        if action == 2 and charge > 0:
            return charge - cls.STEP_WH, cls.EFFICIENCY * price
        return charge, 0.0

    def _price(self) -> float:
        return self.CURVE[self.hour] + self.offset

    def _observe(self) -> Info:
        return {
            "charge_wh": np.array([self.charge], np.float32),
            "eur_per_wh": np.array([self._price() / self.STEP_WH], np.float32),
            "hour": self.hour,
        }

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Info, Info]:
        super().reset(seed=seed)
        self.charge, self.hour, self.offset = 0, 0, 0.0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Info, float, bool, bool, Info]:
        self.charge, income = self.trade(self.charge, self._price(), action)
        self.hour = (self.hour + 1) % 24
        offset = self.np_random.normal(self.PERSISTENCE * self.offset, self.SHOCK)
        self.offset = min(max(offset, -self.MAX_OFFSET), self.MAX_OFFSET)
        return self._observe(), income, False, False, {}


class Admission(gym.Env):
    """Reject the job that has just arrived (0), or queue it on one of three servers (1 to 3).

    The observation is the queues' lengths and the job's kind. ``action_masks()`` rules out servers that
    are full or cannot run the job, and choosing one rejects it. More work arrives than can be done, and the
    jobs that pay best run only on the last server.
    """

    QUEUE = 4
    FINISH_CHANCE = (0.25, 0.15, 0.2)
    ARRIVAL_CHANCE = (0.4, 0.25, 0.2, 0.15)
    FEE = (3.0, 10.0, 20.0, 50.0)
    SERVERS = ((0, 1, 2), (0, 2), (1, 2), (2,))
    WAITING_COST = 0.5

    def __init__(self) -> None:
        self.observation_space = spaces.MultiDiscrete([self.QUEUE + 1] * 3 + [len(self.FEE)])
        self.action_space = spaces.Discrete(4)

    @classmethod
    def legal(cls, queues: list[int], job: int) -> list[bool]:
        return [True] + [server in cls.SERVERS[job] and queues[server] < cls.QUEUE for server in range(3)]

    @classmethod
    def assign(cls, queues: list[int], job: int, action: int) -> tuple[list[int], float]:
        """The new queues and the income."""
        queues, fee = list(queues), 0.0
        if action > 0 and cls.legal(queues, job)[action]:
            queues[action - 1] += 1
            fee = cls.FEE[job]
        return queues, fee - cls.WAITING_COST * sum(queues)

    def action_masks(self) -> np.ndarray:
        return np.array(self.legal(self.queues, self.job))

    def _next_job(self) -> np.ndarray:
        self.job = int(self.np_random.multinomial(1, self.ARRIVAL_CHANCE).argmax())
        return np.array([*self.queues, self.job])

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.queues = [0, 0, 0]
        return self._next_job(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        queues, income = self.assign(self.queues, self.job, int(action))
        finished = self.np_random.random(3) < self.FINISH_CHANCE
        self.queues = [max(length - int(done), 0) for length, done in zip(queues, finished, strict=True)]
        return self._next_job(), income, False, False, {}


class Maintenance(gym.Env):
    """Each day, run (0), service (1) or overhaul (2) each of three pumps.

    A running pump wears, and delivers less as it does. Once broken it costs money each day until it is
    overhauled. The crew's call-out is paid once, however many pumps it works on. The observation is each
    pump's vibration in metres a second, and the reward is in millions of dollars.
    """

    WEAR_CHANCE = (0.15, 0.25, 0.35)
    #: By level of wear. The last level is broken.
    OUTPUT = (1.0e-3, 0.95e-3, 0.85e-3, 0.7e-3, 0.5e-3, -0.5e-3)
    BROKEN = len(OUTPUT) - 1
    SERVICE_COST, OVERHAUL_COST, CALL_OUT = 0.1e-3, 1.0e-3, 0.5e-3
    VIBRATION_PER_LEVEL = 0.002

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 0.02, (3,))
        self.action_space = spaces.MultiDiscrete([3, 3, 3])

    @classmethod
    def work(cls, wear: list[int], orders: list[int]) -> tuple[list[int], float]:
        """The wear after the crew's work, and the day's income."""
        wear, income = list(wear), -cls.CALL_OUT * any(orders)
        for pump, order in enumerate(orders):
            if order == 2:
                wear[pump] = 0
                income -= cls.OVERHAUL_COST
            elif order == 1 and wear[pump] < cls.BROKEN:
                wear[pump] = max(wear[pump] - 2, 0)
                income -= cls.SERVICE_COST
            else:
                income += cls.OUTPUT[wear[pump]]
        return wear, income

    def _observe(self) -> np.ndarray:
        levels = np.array(self.wear) + self.np_random.uniform(0.1, 0.9, 3)
        return (self.VIBRATION_PER_LEVEL * levels).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        super().reset(seed=seed)
        self.wear = self.np_random.integers(self.BROKEN, size=3).tolist()
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Info]:
        wear, income = self.work(self.wear, list(action))
        worn = (self.np_random.random(3) < self.WEAR_CHANCE) & (np.asarray(action) == 0)
        self.wear = np.minimum(wear + worn, self.BROKEN).tolist()
        return self._observe(), income, False, False, {}
