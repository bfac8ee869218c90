"""Show or change a running node, without the ros2 command."""

import argparse

from usp_ros.cli import options as shared
from usp_ros.errors import SettingError

_ACTIONS = {
    "status": "Its health, rates and counts.",
    "mode": "Adapt, freeze, or learn on the side.",
    "reset": "Back to the source model.",
    "rollback": "Back to the last good state.",
    "save": "Write what was learned.",
    "load": "Go on from a saved state.",
    "set": "Change a parameter.",
}
_TRANSITIONS = ("configure", "activate", "deactivate", "cleanup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    helps = _ACTIONS | dict.fromkeys(_TRANSITIONS, "A lifecycle transition.")
    each = {name: actions.add_parser(name, help=text) for name, text in helps.items()}
    each["mode"].add_argument("mode", choices=("adapt", "frozen", "shadow"))
    each["set"].add_argument("assignment", metavar="NAME=VALUE")
    for name in ("save", "load"):
        each[name].add_argument("name", nargs="?", help="In the state folder. Default: state_name.")
    for own in (parser, *each.values()):  # before or after the action
        own.add_argument("--node", default=argparse.SUPPRESS, help="Its full name, if several run.")
        own.add_argument(
            "--timeout", type=shared.positive(float), default=argparse.SUPPRESS, help="To find it. Default: 10 s."
        )
    parser.set_defaults(name=None)


def run(options: argparse.Namespace) -> None:
    from usp_ros.tools.control import Control
    from usp_ros.tools.session import open_tool

    action, given = options.action, vars(options)
    if action == "set" and "=" not in options.assignment:
        raise SettingError(f"set takes NAME=VALUE, not '{options.assignment}'")
    with open_tool("usp_control", options.ros_arguments) as tool:
        control = Control(tool, given.get("node"), given.get("timeout", 10))
        if action == "status":
            print(control.status())
        elif action in ("mode", "set"):
            print(control.set(*options.assignment.split("=", 1) if action == "set" else ("mode", options.mode)))
        elif action in _TRANSITIONS:
            print(control.transition(action))
        else:
            print(control.trigger(action, options.name))
