"""Watch a saved model play, in a window or as a GIF, with Q, V and A beside the frame."""

import argparse
from contextlib import closing

from sb3_double_dueling.cli.arguments import add_saved_model_arguments, check_output, user_path, whole_number

# Pillow holds all of a GIF's frames in memory.
MAX_GIF_FRAMES = 5000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_saved_model_arguments(parser)
    parser.add_argument(
        "--gif", type=user_path, metavar="FILE", help="write a GIF instead of opening a window"
    )
    parser.add_argument("--episodes", type=whole_number(1), default=3, help="episodes to play (default: 3)")
    parser.add_argument(
        "--max-steps",
        type=whole_number(1),
        help="total steps over all episodes (default: 1000 for a GIF, else no limit)",
    )
    parser.add_argument("--fps", type=whole_number(1, 1000), help="frames per second (default: the env's)")


def run(args: argparse.Namespace) -> int:
    import numpy as np

    from sb3_double_dueling.cli.playback import frame_rate, frames, write_gif
    from sb3_double_dueling.cli.saved import SavedModel
    from sb3_double_dueling.envs import window

    max_steps = args.max_steps or (1000 if args.gif else 10**12)
    if args.gif:
        check_output(args.gif, (".gif",), args.force)
        if max_steps > MAX_GIF_FRAMES:
            raise ValueError(f"A GIF takes at most {MAX_GIF_FRAMES} frames. Lower --max-steps.")
    elif not window.has_screen():
        raise ValueError("There is no display to open a window on. Write a GIF instead, with --gif FILE.")

    saved = SavedModel.open(args)
    agent, env = saved.make_env(args.seed, render_mode="rgb_array")
    with closing(env):
        print(f"Playing {saved.describe_env()}")
        pictures, fps = frames(agent, env, args.episodes, max_steps), args.fps or frame_rate(env)
        if args.gif:
            write_gif(pictures, args.gif, fps)
            print(f"Wrote {args.gif}")
            return 0
        with closing(window):
            for picture in pictures:
                if not window.show(np.asarray(picture), f"{saved.path.name} on {args.env}", fps):
                    break
    return 0
