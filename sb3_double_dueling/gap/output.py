"""Writes a measurement to SB3's logger formats."""

import numpy as np
from stable_baselines3.common.logger import DISABLED, KVWriter, Logger, TensorBoardOutputFormat

from sb3_double_dueling.gap.result import GapResult

STEP_KEY = "time/total_timesteps"
# Multiline charts take patterns, and margin charts take tags.
_CHARTS = {
    "Prediction gap": {
        "Predicted and realized": ["Multiline", ["gap/predicted$", "gap/realized$"]],
        "Gap, 95% interval": ["Margin", ["gap/mean", "gap/low", "gap/high"]],
        "Start-state gap, 95% interval": ["Margin", ["gap/start", "gap/start_low", "gap/start_high"]],
        "Raw score": ["Multiline", ["gap/score$"]],
    }
}


def tagged(result: GapResult, dueling: bool) -> dict[str, float]:
    """The scalars of a measurement by logger tag."""
    scalars = result.scalars()
    if dueling:
        scalars.update(value=result.value, advantage_spread=result.advantage_spread)
    return {f"gap/{name}": value for name, value in scalars.items()}


def _formats(logger: Logger) -> list[KVWriter]:
    formats = [] if logger.level == DISABLED else logger.output_formats
    return [output for output in formats if isinstance(output, KVWriter)]


def write_charts(logger: Logger) -> None:
    """Lay out TensorBoard's Custom Scalars tab."""
    for output in _formats(logger):
        if isinstance(output, TensorBoardOutputFormat):
            output.writer.add_custom_scalars(_CHARTS)


def write_values(logger: Logger, step: int, values: dict[str, float]) -> None:
    """
    Write to each format directly. ``logger.record`` would wait for the next dump and take its step,
    and ``logger.dump`` would flush the model's own metrics early.
    """
    excluded: dict[str, tuple[str, ...]] = {**dict.fromkeys(values, ("",)), STEP_KEY: ("tensorboard",)}
    for output in _formats(logger):
        output.write({**values, STEP_KEY: step}, excluded, step)


def write_result(logger: Logger, step: int, result: GapResult, dueling: bool) -> None:
    """Write a measurement's scalars, and its calibration plot to TensorBoard."""
    for output in _formats(logger):
        if isinstance(output, TensorBoardOutputFormat):
            output.writer.add_image("gap/calibration", _calibration_image(result), step, dataformats="HWC")
    write_values(logger, step, tagged(result, dueling))


def _calibration_image(result: GapResult) -> np.ndarray:
    # matplotlib is slow to import, and only TensorBoard needs it.
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    from sb3_double_dueling.gap.plot import calibration_figure

    canvas = FigureCanvasAgg(calibration_figure(result))
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]
