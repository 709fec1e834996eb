"""Play the greedy policy, and draw each frame with the values behind its choice."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from stable_baselines3.common.vec_env import VecEnv

from sb3_double_dueling.agent import Agent
from sb3_double_dueling.common.files import atomic_write
from sb3_double_dueling.envs.base import BLUE, GREEN, ORANGE, WHITE
from sb3_double_dueling.training.masks import MaskReader

PAPER, DIM, HIGHLIGHT = (40, 43, 54), (150, 155, 170), (62, 68, 88)
PANEL_WIDTH, MARGIN, ROW_HEIGHT, HEADER_HEIGHT = 340, 14, 22, 96
MAX_ROWS = 20
SCENE_SIDE = 288


@dataclass(frozen=True)
class Moment:
    """One decision: what was on screen, what the network made of it, and the action chosen."""

    episode: int
    step: int
    score: float
    scene: np.ndarray
    q_values: np.ndarray
    legal: np.ndarray
    choice: int


def play(agent: Agent, env: VecEnv, episodes: int, max_steps: int) -> Iterator[Moment]:
    """Yield the greedy policy's decisions in one monitored env that renders to arrays."""
    observation: Any = env.reset()
    masks = MaskReader(env) if agent.action_masking else None
    episode, step, dones, infos = 1, 0, np.ones(1, bool), [dict[str, Any]()]
    for _ in range(max_steps):
        legal = np.ones(agent.action_space.n, bool)
        if masks:
            masks.note_step(dones, infos)
            (legal,) = masks.read()
        actions, (q_values,) = agent.step(observation, legal, dones)
        # The monitor's rewards are the env's own: not clipped or normalised, and over all of its lives.
        score, choice = sum(env.get_attr("rewards")[0]), int(actions[0] - agent.action_space.start)
        yield Moment(episode, step, score, _scene(env), q_values, legal, choice)
        observation, _, dones, infos = env.step(actions)
        step += 1
        if "episode" in infos[0]:
            if episode == episodes:
                return
            episode, step = episode + 1, 0


def check_renders(env: VecEnv | None) -> None:
    if env is None or "rgb_array" not in env.metadata.get("render_modes", ()):
        raise ValueError('The env has no "rgb_array" render mode, so there is nothing to show.')


def _scene(env: VecEnv) -> np.ndarray:
    check_renders(env)
    if (image := env.get_images()[0]) is None:
        raise ValueError('The env drew no frame. Its constructor should keep render_mode="rgb_array".')
    scene = np.asarray(image)
    # MinAtar renders floats from 0 to 1.
    return (scene * 255 if scene.dtype.kind == "f" else scene).astype(np.uint8)


def action_names(env: VecEnv) -> list[str]:
    actions: Any = env.action_space
    names = env.env_method("get_action_meanings")[0] if env.has_attr("get_action_meanings") else []
    if len(names) == actions.n:
        return [name.lower() for name in names]
    return [f"action {actions.start + index}" for index in range(actions.n)]


def frame_rate(env: VecEnv) -> float:
    metadata: dict[str, Any] = env.metadata
    return metadata.get("render_fps") or 10


def frames(agent: Agent, env: VecEnv, episodes: int, max_steps: int) -> Iterator[Image.Image]:
    """Yield a picture of each decision: the env's frame, and beside it Q, V and A."""
    names, scale = action_names(env), 1e-9
    for moment in play(agent, env, episodes, max_steps):
        # The bars' scale only ever grows, so that a decision that matters looks like one.
        scale = max(scale, np.abs(moment.q_values - moment.q_values.mean())[moment.legal].max())
        scene, panel = _resized(moment.scene), _panel(moment, names, scale, agent.dueling)
        frame = Image.new("RGB", (scene.width + panel.width, max(scene.height, panel.height)), PAPER)
        frame.paste(scene, (0, (frame.height - scene.height) // 2))
        frame.paste(panel, (scene.width, 0))
        yield frame


def _resized(scene: np.ndarray) -> Image.Image:
    image = Image.fromarray(scene)
    factor = -(-SCENE_SIDE // max(image.size))
    image = image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)
    image.thumbnail((640, 480))
    return image


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def _panel(moment: Moment, names: list[str], scale: float, dueling: bool) -> Image.Image:
    # Q = V + A with A centred, so V is the mean of Q. A plain head has no V of its own: say "mean Q".
    value = moment.q_values.mean()
    best_first = np.argsort(np.where(moment.legal, -moment.q_values, np.inf), kind="stable")
    shown = sorted(best_first[:MAX_ROWS])
    panel = Image.new("RGB", (PANEL_WIDTH, HEADER_HEIGHT + ROW_HEIGHT * len(shown) + MARGIN), PAPER)
    draw = ImageDraw.Draw(panel)
    q_right, a_right, bar_centre, bar_reach = 172, 236, 288, 40

    def write(x: int, y: int, text: str, colour: tuple, anchor: str = "lm", size: int = 14) -> None:
        draw.text((x, y), text, colour, _font(size), anchor)

    write(MARGIN, 20, f"episode {moment.episode}   step {moment.step}   score {moment.score:.5g}", DIM)
    write(MARGIN, 50, f"{'V' if dueling else 'mean Q'} = {_number(value)}", BLUE, size=20)
    write(MARGIN, 84, "" if len(shown) == len(names) else f"best {MAX_ROWS} of {len(names)}", DIM)
    write(q_right, 84, "Q", DIM, "rm")
    write(a_right, 84, "A" if dueling else "Q-mean", DIM, "rm")
    for row, action in enumerate(shown):
        y = HEADER_HEIGHT + row * ROW_HEIGHT + ROW_HEIGHT // 2
        if action == moment.choice:
            draw.rectangle((MARGIN // 2, y - 10, PANEL_WIDTH - MARGIN // 2, y + 10), HIGHLIGHT)
        write(MARGIN, y, names[action][:14], WHITE if moment.legal[action] else DIM)
        if not moment.legal[action]:
            write(q_right, y, "illegal", DIM, "rm")
            continue
        advantage = moment.q_values[action] - value
        write(q_right, y, _number(moment.q_values[action]), WHITE, "rm")
        write(a_right, y, _number(advantage, "+"), WHITE, "rm")
        left, right = sorted((bar_centre, bar_centre + round(bar_reach * advantage / scale)))
        draw.rectangle((left, y - 6, right, y + 6), GREEN if advantage > 0 else ORANGE)
    return panel


def _number(value: float, sign: str = "") -> str:
    return format(value, sign + (".3f" if abs(value) < 10 else ".2f" if abs(value) < 1000 else ".2g"))


def write_gif(pictures: Iterable[Image.Image], path: Path, fps: float) -> None:
    paletted = (picture.quantize(method=Image.Quantize.FASTOCTREE) for picture in pictures)
    first = next(paletted)
    # Browsers slow down a GIF whose frames are shorter than 20 ms.
    duration = max(20, round(1000 / fps))
    with atomic_write(path) as file:
        first.save(file, "GIF", save_all=True, append_images=paletted, duration=duration, loop=0)
