"""Export a saved model as one ONNX file, with normalisation, frame stacking and masking inside."""

import argparse
from contextlib import closing

from sb3_double_dueling.cli.arguments import add_saved_model_arguments, check_output, user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_saved_model_arguments(parser)
    parser.add_argument("--out", type=user_path, metavar="FILE", help="default: a .onnx beside the model")


def run(args: argparse.Namespace) -> int:
    from sb3_double_dueling.cli.saved import SavedModel

    saved = SavedModel.open(args, needs_env=False)
    out = args.out or saved.path.with_name(f"{saved.path.name.removesuffix('.zip')}.onnx")
    check_output(out, (".onnx",), args.force)
    agent, space = saved.agent, None
    if saved.config is not None:
        agent, env = saved.make_env(args.seed)
        with closing(env):
            space = env.observation_space
    agent.export(out, space)
    print(f"Wrote {out}")
    return 0
