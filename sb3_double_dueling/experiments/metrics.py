"""The base of callbacks that record a study's own measurements."""

from stable_baselines3.common.callbacks import BaseCallback


class Metrics(BaseCallback):
    """An SB3 callback whose recorded values are kept with each run. Give a subclass to ``compare``."""

    def __init__(self) -> None:
        super().__init__()
        self.points: dict[str, list[tuple[float, float]]] = {}

    def record(self, name: str, x: float, value: float) -> None:
        """
        :param name: The metric's name.
        :param x: A step or an episode. The report averages the seeds' values at equal ``x``.
        :param value: The metric's value there.
        """
        self.points.setdefault(name, []).append((float(x), float(value)))

    def _on_step(self) -> bool:
        return True
