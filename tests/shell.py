"""Run the manual's shell commands in this process, cut down to a few steps."""

import configparser
import re
import runpy
import shlex
import shutil
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_double_dueling.cli import PROGRAM, build_parser, main
from sb3_double_dueling.cli.runs import RunFolder

ROOT = Path(__file__).parents[1]
STEPS = 48
#: These take the place of the page's own, since argparse keeps an option's last value.
STUDY = f"--steps {STEPS} --seeds 1 --evaluations 1 --jobs 1"
SMALL = {
    "train": f"--steps {STEPS} --no-progress --no-gif",
    "evaluate": "--episodes 2",
    "watch": "--max-steps 3",
    "compare": f"{STUDY} --descriptive",
    "ablate": STUDY,
    "tune": f"--steps {STEPS} --trials 2 --max-seeds 5 --jobs 1",
    "zoo train": f"-n {STEPS} --eval-freq -1 --n-trials 1 --n-evaluations 1 --no-optim-plots",
    "zoo enjoy": "-n 3 --no-render",
}
#: Programs that are not ours to test, or that would run the tests again.
NOT_RUN = {"cd", "dask", "git", "pytest", "source", "tensorboard"}
MY_ENVS = """
import gymnasium as gym

gym.register("MyEnv-v0", lambda size=4: gym.make("CartPole-v1").unwrapped, max_episode_steps=50)
"""
#: The files that the manual takes its reader to have.
TEXTS = {
    "my_envs.py": MY_ENVS,
    "my_module.py": MY_ENVS,
    "dqn.yml": "default: {policy: MlpPolicy, learning_rate: 1e-3}",
    "space.yml": "gamma: [0.9, 0.99]",
}


def commands(block):
    """The words of each command in a block of shell."""
    for line in block.replace("\\\n", " ").splitlines():
        for command in re.sub(r"(^|\s)#.*", "", line).split("&&"):
            if words := shlex.split(command):
                yield words


def run(words):
    match words:
        case ["python", "-m", "sb3_double_dueling", *arguments]:
            run_ours(arguments)
        case [program, *arguments] if program == PROGRAM:
            run_ours(arguments)
        case ["python", script] if Path(script).exists():
            runpy.run_path(script, run_name="__main__")
        case ["python", "-m", module, *_]:  # benchmarks take minutes or hours
            assert find_spec(module)
        case ["make", target]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["pip", "install", *arguments]:
            setup = configparser.ConfigParser()
            setup.read(ROOT / "setup.cfg")
            for extras in re.findall(r"\.\[(.*?)\]", " ".join(arguments)):
                assert set(extras.split(",")) <= set(setup["options.extras_require"])
        case [program, *_]:
            assert program in NOT_RUN


def run_ours(arguments):
    if {"-h", "--help", "--version"} & set(arguments):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
        return
    args = build_parser().parse_args(arguments)
    if not find_spec("Box2D"):
        arguments = [word.replace("LunarLander-v3", "CartPole-v1") for word in arguments]
    for word in arguments:
        provide(word)
    small = SMALL.get(f"zoo {args.script}" if args.command == "zoo" else args.command, "").split()
    if getattr(args, "resume", None) and args.command == "train":
        small = prepare_to_resume(args)
    # One needs a cluster, and the others cannot be combined with the small options.
    for option in ("--dask", "--minutes", "--max-seeds"):
        if option in arguments:
            del arguments[arguments.index(option) : arguments.index(option) + 2]
    assert not any(word.startswith("--dask") for word in arguments), "Write it as --dask ADDRESS."
    assert main([*arguments, *small]) == 0


def provide(word):
    """Make the reader's file or run that a word names, unless the page has made it."""
    module = word.partition(":")[0]
    for name in {word, f"{module}.py"} & TEXTS.keys():
        if not Path(name).exists():
            Path(name).write_text(TEXTS[name])
    if word in ("my_dqn.zip", "model.zip") and not Path(word).exists():
        DQN("MlpPolicy", "CartPole-v1", buffer_size=100, seed=0).learn(STEPS).save(word)
    if word == "vecnormalize.pkl" and not Path(word).exists():
        VecNormalize(make_vec_env("CartPole-v1")).save(word)
    if (folder := re.match(r"runs/([\w-]+-v\d+)_1", word)) and not Path(folder[0]).exists():
        assert main(["train", folder[1], *SMALL["train"].split()]) == 0


class CtrlC(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 2 * self.model.n_envs:
            signal.raise_signal(signal.SIGINT)
        return True


def prepare_to_resume(args):
    """Leave a run that the command can extend or go on with, and return the command's small options."""
    if args.steps:
        return ["--steps", str(2 * RunFolder.open(args.resume).config.n_timesteps), "--no-progress"]
    env = args.env or "MiniPong-v0"
    if args.resume is not True:
        env = RunFolder.open(args.resume).config.env
        shutil.rmtree(args.resume)
    assert main(["train", env, *SMALL["train"].split(), "--set", f"callback={__name__}.CtrlC"]) == 130
    return ["--no-progress"]
