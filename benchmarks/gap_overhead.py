"""What PredictionGapCallback adds, at its defaults and with TensorBoard on, to one default learn().

The callback's time and the rest are taken in the same run. Run as: python -m benchmarks.gap_overhead
"""

import argparse
import tempfile
import time
from collections.abc import Callable

from sb3_double_dueling import DoubleDuelingDQN, PredictionGapCallback


class TimedCallback(PredictionGapCallback):
    seconds = 0.0

    def _timed(self, hook: Callable[[], bool | None]) -> bool:
        start = time.perf_counter()
        hook()
        self.seconds += time.perf_counter() - start
        return True

    def _on_training_start(self) -> None:
        self._timed(super()._on_training_start)

    def _on_step(self) -> bool:
        return self._timed(super()._on_step)

    def _on_training_end(self) -> None:
        self._timed(super()._on_training_end)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps
    print("| Env | Training, s | Callback, s | Added | Measurements | Env steps each |")
    print("|---|---|---|---|---|---|")
    for policy, env_id in [("CnnPolicy", "MiniPong-v0"), ("MlpPolicy", "CartPole-v1")]:
        with tempfile.TemporaryDirectory() as folder:
            model = DoubleDuelingDQN(policy, env_id, seed=0, tensorboard_log=folder)
            callback = TimedCallback()
            start = time.perf_counter()
            model.learn(steps, callback=callback)
            training = time.perf_counter() - start - callback.seconds
            model.logger.close()
        spent = [result.steps for _, result in callback.history]
        print(
            f"| {env_id} | {training:.1f} | {callback.seconds:.1f} | {callback.seconds / training:.1%} "
            f"| {len(spent)} | {sum(spent) / len(spent):,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
