"""Write a saved state's student as a Hugging Face checkpoint.

The prompt is no part of such a checkpoint, so the export scores differently from the node.
"""

import argparse

from usp_ros.cli import options as shared
from usp_ros.settings import DEFAULT_MODEL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("state", type=shared.path, metavar="STATE", help="A file from the node's save service.")
    parser.add_argument("out", type=shared.path, metavar="OUT", help="The checkpoint's folder, which must not exist.")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="The state's source checkpoint. Default: %(default)s.")
    parser.add_argument("--camera", help="Whose biases to take, from a light state of several cameras.")


def run(options: argparse.Namespace) -> None:
    from usp_ros.adapt import state
    from usp_ros.files import staged
    from usp_ros.model.checkpoint import load_checkpoint

    with staged(options.out) as draft:
        checkpoint = load_checkpoint(options.model)
        checkpoint.export(draft, state.student(state.read(options.state, checkpoint), checkpoint, options.camera))
    print(f"wrote {options.out}")
