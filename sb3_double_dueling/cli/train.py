"""Train and evaluate an agent, and save it with TensorBoard logs and a GIF in a new folder."""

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

from sb3_double_dueling.cli import PROGRAM, is_from_user_code, print_findings
from sb3_double_dueling.cli.arguments import (
    add_config_arguments,
    add_device_argument,
    config_from_arguments,
    seed_number,
    user_path,
    whole_number,
)
from sb3_double_dueling.common.formats import number

if TYPE_CHECKING:
    from sb3_double_dueling.cli.runs import RunFolder
    from sb3_double_dueling.cli.saved import SavedModel
    from sb3_double_dueling.config import Config
    from sb3_double_dueling.evaluation.keeper import Outcome
    from sb3_double_dueling.sb3.base import DoubleDuelingBase

GIF_FRAMES = 500
#: With fewer episodes than this, the score comes with advice on getting a surer one.
FEW_EPISODES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = whole_number(1)
    parser.add_argument("env", nargs="?", help="an env id, such as MiniPong-v0")
    parser.add_argument(
        "--steps",
        type=steps,
        help="total timesteps (default: the preset's); with --resume, a larger total extends the run",
    )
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
        help="resume from a run's last checkpoint (default: the newest unfinished run)",
    )
    measuring = parser.add_mutually_exclusive_group()
    gaps = (
        "also measure the prediction gap in full every N timesteps (default: evaluation uses at most a "
        "tenth as many steps as training)"
    )
    measuring.add_argument("--gap-every", type=steps, metavar="STEPS", help=gaps)
    measuring.add_argument(
        "--no-eval", action="store_true", help="skip all evaluation, and save no best model"
    )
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
            callbacks = current.config.make_callbacks()
            if args.steps and args.steps > current.config.n_timesteps:
                current = current.extended(model.num_timesteps, args.steps)
            print(
                f"Resuming {current.folder} at step {model.num_timesteps:,} of {current.config.n_timesteps:,}"
            )
            return _train(model, callbacks, current, args)

    if args.env is None:
        raise ValueError(f"Name an env, as in: {PROGRAM} train MiniPong-v0")
    config, seed = _asked_config(args), args.seed or 0
    with closing(config.make_env(seed)) as env:
        # Build the model first: bad settings should leave no folder behind.
        model = config.make_model(env, seed, device=_device(args, config))
        callbacks = config.make_callbacks()
        current = RunFolder.create(args.out, config, seed)
        print(f"Training {type(model).__name__} on {config.env} for {config.n_timesteps:,} steps")
        print(f"Settings: {config.origin}\nSeed: {seed}. Folder: {current.folder}")
        return _train(model, callbacks, current, args)


def _asked_config(args: argparse.Namespace) -> "Config":
    config = config_from_arguments(args)
    return config.updated({"n_timesteps": args.steps}) if args.steps else config


def _device(args: argparse.Namespace, config: "Config") -> str:
    return config.hyperparams.get("device", "auto") if args.device == "auto" else args.device


def _run_to_resume(args: argparse.Namespace) -> "RunFolder":
    from sb3_double_dueling.cli.runs import MODEL, RunFolder

    found = (
        RunFolder.last_unfinished(args.out, args.env) if args.resume is True else RunFolder.open(args.resume)
    )
    length = found.config.n_timesteps
    if found.is_finished and (args.steps or 0) <= length:
        raise ValueError(
            f"This run has finished: its model is {found.folder / MODEL}. To extend it, give its new length, "
            f"as in: {_resume_command(found, args)} --steps {2 * length}"
        )
    if changed := _changed_settings(found, args):
        steps = f" --steps {args.steps}" if (args.steps or 0) > length else ""
        raise ValueError(
            f"{found.folder} was started with other settings ({', '.join(changed)}), which its config.json "
            f"lists. To resume with those, run: {_resume_command(found, args)}{steps}"
        )
    return found


def _changed_settings(found: "RunFolder", args: argparse.Namespace) -> list[str]:
    """The first command with --resume added is fine. Settings that would be ignored are not."""
    length = found.config.n_timesteps
    first_length = found.first_length or length  # the recipe was fitted to this one
    # Updating also reads an old `normalize` as it is read today.
    started = found.config.updated(found.config.hyperparams | {"n_timesteps": first_length})
    asked = replace(started, env=args.env or started.env)
    if any([args.algo, args.hyperparams, args.overrides, args.env_args, args.wrappers]):
        options = {
            "env": asked.env,
            "imports": started.imports,
            "overrides": [f"n_timesteps={first_length}", *args.overrides],
            "steps": args.steps and first_length,
        }
        asked = _asked_config(argparse.Namespace(**vars(args) | options))
    old, new = (record.pop("hyperparams") | record for record in (started.to_record(), asked.to_record()))
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    changed += ["seed"] * (args.seed not in (None, found.seed))
    return changed + ["steps"] * ((args.steps or length) < length)


def _resume_command(current: "RunFolder", args: argparse.Namespace) -> str:
    options = [f"--device={args.device}"] * (args.device != "auto") + ["--no-eval"] * args.no_eval
    options += [f"--gap-every={args.gap_every}"] * bool(args.gap_every)
    return shlex.join([PROGRAM, "train", f"--resume={current.folder}", *options])


def _train(
    model: "DoubleDuelingBase", callbacks: list, current: "RunFolder", args: argparse.Namespace
) -> int:
    from stable_baselines3.common.logger import configure

    from sb3_double_dueling.cli.runs import (
        BEST_MODEL,
        CONFIG,
        MODEL,
        RunCheckpoints,
        SaveOrStop,
        stage_beside,
    )
    from sb3_double_dueling.cli.saved import SavedModel
    from sb3_double_dueling.evaluation.keeper import Scorekeeper

    steps, path = current.config.n_timesteps, current.folder / MODEL
    # With these inside, a copy of the model's file or of a checkpoint is enough to rebuild its env.
    model.attachments[CONFIG] = json.dumps(current.config.to_record()).encode()
    logs = Path(model.tensorboard_log) / current.folder.name if model.tensorboard_log else current.folder
    model.set_logger(configure(str(logs), ["tensorboard", "stdout"] if model.verbose else ["tensorboard"]))
    saver, stage = SaveOrStop(current), partial(stage_beside, model, current)
    keeper = Scorekeeper(
        stage, current.folder / BEST_MODEL, current.seed, current.extended_at or 0, args.gap_every
    )
    save_every = args.checkpoint_every or max(steps // 20, 10_000)
    # It saves before the user's callbacks, which may fail, and after them, as they may change the model.
    callbacks = [saver, *callbacks, saver] if callbacks else [saver]
    callbacks += [RunCheckpoints(save_every, current.checkpoints, keep=2)] + (
        [] if args.no_eval else [keeper]
    )
    first_step, start = model.num_timesteps, time.perf_counter()
    # An extended run takes up its schedules where a run of the new length would be.
    learn = partial(model.learn, steps - first_step, reset_num_timesteps=not args.resume)
    go = model.resume if args.resume and model._total_timesteps == steps else learn

    with closing(model.logger), closing(keeper):
        try:
            with saver.listening():
                go(callback=callbacks, progress_bar=not args.no_progress)
            seconds = time.perf_counter() - start - keeper.seconds
            outcome = None if saver.stopped or args.no_eval else keeper.finish()
        except BaseException:
            if saver.saved:
                print(f"Training finished, and the model is in {path}")
            raise
    if saver.stopped:
        print(f"Stopped at step {model.num_timesteps:,} with a checkpoint. To resume, run:")
        print(f"  {_resume_command(current, args)}")
        return 128 + saver.received

    if outcome:
        _print_outcome(outcome, model, current.folder)
    print(f"Trained for {model.num_timesteps - first_step:,} steps in {seconds:.1f} s")
    if outcome:
        print(f"Measured for {keeper.steps:,} steps in {keeper.seconds:.1f} s")
    print(f"Model:  {path}")
    if outcome:
        print(f"Best:   {keeper.best_path}")
    if not args.no_gif:
        print(f"GIF:    {_record(SavedModel(path, model, model.agent(), current.config), current.seed)}")
    print(f"Curves: {shlex.join(['tensorboard', '--logdir', str(logs)])}")
    return 0


def _print_outcome(outcome: "Outcome", model: "DoubleDuelingBase", folder: Path) -> None:
    print(outcome.score)
    is_rough = min(len(outcome.score.episodes), len(outcome.score.random_episodes)) < FEW_EPISODES
    if is_rough and (recent := [info["r"] for info in model.ep_info_buffer or []][-FEW_EPISODES:]):
        mean = number(sum(recent) / len(recent))
        print(f"Training:   {mean} (its last {len(recent)} episode(s), with exploration)")
    if outcome.rival:
        step, score = outcome.rival
        print(f"Earlier:    {score.figures()}; the best so far, from step {step:,}")
        print(f"Best model: the {'last' if outcome.best_step == model.num_timesteps else 'earlier'} one")
    else:
        print("Best model: the last one, as no earlier one was measured")
    if is_rough:
        print(
            "Few evaluation episodes fit in a tenth of the run's timesteps, so the scores and the "
            "diagnosis are rough."
        )
        print(f"For a more precise score, run: {shlex.join([PROGRAM, 'evaluate', str(folder)])}")
    if outcome.gap:
        print("", outcome.gap.summary(omit=("Verdict", "Score")), sep="\n")
    else:
        _print_why_no_gap(outcome, model, folder)
    if outcome.findings is not None:
        print_findings(outcome.findings)


def _print_why_no_gap(outcome: "Outcome", model: "DoubleDuelingBase", folder: Path) -> None:
    from gymnasium.wrappers import TimeLimit

    episodes, env = outcome.score.episodes, model.get_env()
    assert env is not None
    reason = f"at gamma={model.gamma}, too much of the return lies beyond the steps that were recorded"
    print(f"\nNo prediction gap: {reason if len(episodes) > 1 else 'it takes at least two episodes'}.")
    if any(episode.is_truncated for episode in episodes) and not any(env.env_is_wrapped(TimeLimit)):
        print("The env truncates by itself. Use max_episode_steps instead, so that `gap` can lift the limit.")
    else:
        print(f"To measure it with more steps, run: {shlex.join([PROGRAM, 'gap', str(folder)])}")


def _record(saved: "SavedModel", seed: int) -> str:
    """Write a GIF of one episode. Return its path, or why there is none: the run has not failed."""
    from sb3_double_dueling.cli.playback import check_renders, frame_rate, frames, write_gif

    path = saved.path.with_name("agent.gif")
    try:
        check_renders(saved.model.get_env())
        agent, env = saved.make_env(seed, render_mode="rgb_array")
        with closing(env):
            write_gif(frames(agent, env, 1, GIF_FRAMES), path, frame_rate(env))
    except Exception as error:
        if is_from_user_code(error):
            traceback.print_exc()
        return f"none. {error}"
    return str(path)
