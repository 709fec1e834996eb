"""Train an agent, and save it with its curves and a GIF in a new folder."""

import argparse
import json
import shlex
import time
import traceback
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_double_dueling.cli import PROGRAM, is_from_user_code
from sb3_double_dueling.cli.arguments import (
    add_config_arguments,
    add_device_argument,
    config_from_arguments,
    seed_number,
    user_path,
    whole_number,
)

if TYPE_CHECKING:
    from sb3_double_dueling.cli.runs import RunFolder
    from sb3_double_dueling.cli.saved import SavedModel
    from sb3_double_dueling.config import Config
    from sb3_double_dueling.sb3.base import DoubleDuelingBase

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
    gaps = "steps between gap measurements (default: a tenth of the run, at least 5,000)"
    parser.add_argument("--gap-every", type=steps, metavar="STEPS", help=gaps)
    saves = "steps between checkpoints (default: a twentieth of the run, at least 10,000)"
    parser.add_argument("--checkpoint-every", type=steps, metavar="STEPS", help=saves)
    parser.add_argument("--no-gif", action="store_true", help="do not record the trained agent")
    parser.add_argument("--no-progress", action="store_true", help="show no progress bar")
    add_device_argument(parser)
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from sb3_double_dueling.cli.runs import RunFolder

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
    config, seed = _asked_config(args), args.seed or 0
    with closing(config.make_env(seed)) as env:
        # Build the model first: bad settings should leave no folder behind.
        model = config.make_model(env, seed, device=_device(args, config))
        callbacks = config.make_callbacks()
        current = RunFolder.create(args.out, config, seed)
        print(f"Training {type(model).__name__} on {config.env} for {config.n_timesteps:,} steps")
        print(f"Settings: {config.origin}. Seed: {seed}. Folder: {current.folder}")
        return _train(model, callbacks, current, args)


def _asked_config(args: argparse.Namespace) -> "Config":
    config = config_from_arguments(args)
    return config.updated({"n_timesteps": args.steps}) if args.steps else config


def _device(args: argparse.Namespace, config: "Config") -> str:
    return config.hyperparams.get("device", "auto") if args.device == "auto" else args.device


def _run_to_resume(args: argparse.Namespace) -> "RunFolder":
    from sb3_double_dueling.cli.runs import RunFolder

    found = (
        RunFolder.last_unfinished(args.out, args.env) if args.resume is True else RunFolder.open(args.resume)
    )
    # The first command with --resume added is fine. Settings that would be ignored are not.
    started = found.config.updated(found.config.hyperparams)  # with an old `normalize` read as it is today
    asked = replace(started, env=args.env or started.env)
    if any([args.steps, args.algo, args.hyperparams, args.overrides, args.env_args, args.wrappers]):
        asked = _asked_config(argparse.Namespace(**vars(args) | {"env": asked.env}))
    if asked.to_record() != started.to_record() or args.seed not in (None, found.seed):
        raise ValueError(
            f"{found.folder} was started with other settings, which its config.json lists. "
            f"Go on with those by running: {_resume_command(found, args)}"
        )
    return found


def _resume_command(current: "RunFolder", args: argparse.Namespace) -> str:
    device = [] if args.device == "auto" else [f"--device={args.device}"]
    return shlex.join([PROGRAM, "train", f"--resume={current.folder}", *device])


def _train(
    model: "DoubleDuelingBase", callbacks: list, current: "RunFolder", args: argparse.Namespace
) -> int:
    from stable_baselines3.common.logger import configure

    from sb3_double_dueling.checkpoint import RollingCheckpointCallback
    from sb3_double_dueling.cli.runs import CONFIG, MODEL, RunGap, SaveOrStop
    from sb3_double_dueling.cli.saved import SavedModel

    steps, path = current.config.n_timesteps, current.folder / MODEL
    # With these inside, a copy of the model's file or of a checkpoint is enough to rebuild its env.
    model.attachments[CONFIG] = json.dumps(current.config.to_record()).encode()
    logs = Path(model.tensorboard_log) / current.folder.name if model.tensorboard_log else current.folder
    model.set_logger(configure(str(logs), ["tensorboard", "stdout"] if model.verbose else ["tensorboard"]))
    saver, gap = SaveOrStop(current), RunGap(current, args.gap_every or max(steps // 10, 5000))
    save_every = args.checkpoint_every or max(steps // 20, 10_000)
    # It saves before the user's callbacks, which may fail, and after them, as they may change the model.
    callbacks = [saver, *callbacks, saver] if callbacks else [saver]
    callbacks += [RollingCheckpointCallback(save_every, current.checkpoints, keep=2), gap]
    go = model.resume if args.resume else partial(model.learn, steps)

    first_step, start = model.num_timesteps, time.perf_counter()
    with closing(model.logger), saver.listening():
        try:
            go(callback=callbacks, progress_bar=not args.no_progress)
        except Exception:
            if path.exists():
                print(f"Training finished, and the model is in {path}")
            raise
    if saver.stopped:
        print(f"Stopped at step {model.num_timesteps:,} with a checkpoint. To go on, run:")
        print(f"  {_resume_command(current, args)}")
        return 128 + saver.received

    print(f"Trained for {model.num_timesteps - first_step:,} steps in {time.perf_counter() - start:.1f} s")
    print(gap.history[-1][1].summary())
    print(f"Model:  {path}")
    if not args.no_gif:
        print(f"GIF:    {_record(SavedModel(path, model.agent(), current.config), current.seed)}")
    print(f"Curves: {shlex.join(['tensorboard', '--logdir', str(logs)])}")
    return 0


def _record(saved: "SavedModel", seed: int) -> str:
    """Write a GIF of one episode. Return its path, or why there is none: the run has not failed."""
    from sb3_double_dueling.cli.playback import frame_rate, frames, write_gif

    path = saved.path.with_name("agent.gif")
    try:
        agent, env = saved.make_env(seed, render_mode="rgb_array")
        with closing(env):
            write_gif(frames(agent, env, 1, GIF_FRAMES), path, frame_rate(env))
    except Exception as error:
        if is_from_user_code(error):
            traceback.print_exc()
        return f"none. {error}"
    return str(path)
