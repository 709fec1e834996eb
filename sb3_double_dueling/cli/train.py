"""Train an agent, and save it with its curves and a GIF in a new folder."""

import argparse
import shlex
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sb3_double_dueling.cli import PROGRAM
from sb3_double_dueling.cli.arguments import (
    GAP_ENVS,
    add_device_argument,
    seed_number,
    user_path,
    whole_number,
)
from sb3_double_dueling.cli.options import add_config_arguments, config_from_arguments

if TYPE_CHECKING:
    from sb3_double_dueling.cli.runs import Run
    from sb3_double_dueling.cli.saved import SavedAgent
    from sb3_double_dueling.config import Config

GIF_FRAMES = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = whole_number(1)
    parser.add_argument("env", nargs="?", help="an env id, such as MiniPong-v0")
    parser.add_argument("--steps", type=steps, help="env steps to train for (default: the preset's)")
    parser.add_argument("--seed", type=seed_number, help="default: 0")
    parser.add_argument(
        "--out", type=user_path, default="runs", metavar="DIR", help="where run folders go (default: runs)"
    )
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        type=user_path,
        metavar="RUN_FOLDER",
        help="go on from a run's last checkpoint (default: the newest unfinished run)",
    )
    for flag, text in [
        ("--gap-every", "steps between gap measurements (default: a tenth of the run, at least 5,000)"),
        (
            "--checkpoint-every",
            "steps between checkpoints (default: a twentieth of the run, at least 10,000)",
        ),
    ]:
        parser.add_argument(flag, type=steps, metavar="STEPS", help=text)
    parser.add_argument("--no-gif", action="store_true", help="do not record the trained agent")
    parser.add_argument("--no-progress", action="store_true", help="show no progress bar")
    add_device_argument(parser)
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from sb3_double_dueling.cli.runs import Run

    if args.resume:
        current = _run_to_resume(args)
        checkpoint = current.checkpoint_to_resume()
        with closing(current.config.make_env(current.seed)) as env:
            device = _device(args, current.config)
            model = current.config.model_class.load_checkpoint(checkpoint, env, device=device)
            print(f"Resuming {current.folder} at step {model.num_timesteps:,}")
            return _train(model, current.config.make_callbacks(), current, args)

    if args.env is None:
        raise ValueError(f"Name an env, as in: {PROGRAM} train MiniPong-v0")
    config, seed = _config(args), args.seed or 0
    with closing(config.make_env(seed)) as env:
        # Build the model first: bad settings should leave no folder behind.
        model = config.make_model(env, seed, device=_device(args, config))
        callbacks = config.make_callbacks()
        current = Run.create(args.out, config, seed)
        print(f"Training {type(model).__name__} on {config.env} for {config.n_timesteps:,} steps")
        print(f"Settings: {config.origin}. Seed: {seed}. Folder: {current.folder}")
        return _train(model, callbacks, current, args)


def _config(args: argparse.Namespace) -> "Config":
    config = config_from_arguments(args)
    return config.updated({"n_timesteps": args.steps}) if args.steps else config


def _device(args: argparse.Namespace, config: "Config") -> str:
    return config.hyperparams.get("device", "auto") if args.device == "auto" else args.device


def _run_to_resume(args: argparse.Namespace) -> "Run":
    from sb3_double_dueling.cli.runs import Run

    found = Run.last_unfinished(args.out, args.env) if args.resume is True else Run.open(args.resume)
    # The first command with --resume added is fine. Settings that would be ignored are not.
    asked = replace(found.config, env=args.env or found.config.env)
    if any([args.steps, args.algo, args.hyperparams, args.overrides, args.env_args, args.wrappers]):
        asked = _config(argparse.Namespace(**vars(args) | {"env": asked.env}))
    if asked.to_record() != found.config.to_record() or args.seed not in (None, found.seed):
        raise ValueError(
            f"{found.folder} was started with other settings, which its config.json lists. "
            f"Go on with those by running: {_resume_command(found, args)}"
        )
    return found


def _resume_command(current: "Run", args: argparse.Namespace) -> str:
    device = [] if args.device == "auto" else [f"--device={args.device}"]
    return shlex.join([PROGRAM, "train", f"--resume={current.folder}", *device])


def _train(model: Any, callbacks: list, current: "Run", args: argparse.Namespace) -> int:
    from stable_baselines3.common.logger import configure

    from sb3_double_dueling.checkpoint import RollingCheckpointCallback
    from sb3_double_dueling.cli.runs import StopOnSignal
    from sb3_double_dueling.cli.saved import SaveWhenFinished
    from sb3_double_dueling.gap import PredictionGapCallback

    config, steps = current.config, current.config.n_timesteps
    logs = Path(model.tensorboard_log) / current.folder.name if model.tensorboard_log else current.folder
    model.set_logger(configure(str(logs), ["tensorboard", "stdout"] if model.verbose else ["tensorboard"]))
    stop = StopOnSignal(current.checkpoints)
    gap = PredictionGapCallback(
        lambda: config.make_env(current.seed, GAP_ENVS), args.gap_every or max(steps // 10, 5000)
    )
    save_every = args.checkpoint_every or max(steps // 20, 10_000)
    checkpoints = RollingCheckpointCallback(save_every, current.checkpoints, keep=2)
    saver = SaveWhenFinished(current, stop)
    # It saves before the user's callbacks, which may fail, and after them, as they may change the model.
    saving = [saver, *callbacks, saver] if callbacks else [saver]
    options = {"callback": [*saving, gap, checkpoints, stop], "progress_bar": not args.no_progress}

    first_step, start = model.num_timesteps, time.perf_counter()
    with closing(model.logger), stop.listening():
        try:
            if args.resume:
                model.resume(**options)
            else:
                model.learn(steps, **options)
        except Exception:
            if saver.agent is not None:
                print(f"Training finished, and the model is in {saver.agent.path}")
            raise
        seconds = time.perf_counter() - start
    if (agent := saver.agent) is None:
        print(f"Stopped at step {model.num_timesteps:,} with a checkpoint. To go on, run:")
        print(f"  {_resume_command(current, args)}")
        return 128 + (stop.received or 0)

    print(f"Trained for {model.num_timesteps - first_step:,} steps in {seconds:.1f} s")
    print(gap.history[-1][1].summary())
    print(f"Model:  {agent.path}")
    if not args.no_gif:
        print(f"GIF:    {_record(agent, current.seed)}")
    print(f"Curves: {shlex.join(['tensorboard', '--logdir', str(logs)])}")
    return 0


def _record(agent: "SavedAgent", seed: int) -> str:
    """Write a GIF of one episode. Return its path, or why there is none: the run has not failed."""
    from gymnasium.error import DependencyNotInstalled

    from sb3_double_dueling.cli.playback import frame_rate, frames, write_gif

    path = agent.path.with_name("agent.gif")
    try:
        with closing(agent.make_env(seed, render_mode="rgb_array")) as env:
            write_gif(frames(agent.model, env, 1, GIF_FRAMES), path, frame_rate(env))
    except (ValueError, DependencyNotInstalled) as error:
        return f"none. {error}"
    return str(path)
