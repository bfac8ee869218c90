"""Rewrite the parameter tables in docs/reference.md from the settings' declaration. --check only compares."""

import sys
from pathlib import Path
from typing import Any

from usp_ros.declare import rules
from usp_ros.node_settings import CameraSettings, NodeSettings
from usp_ros.settings import PRESETS, Settings

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MARK = "<!-- scripts/write_reference.py writes the rest of this page. -->\n"


def shown(value: Any) -> str:
    if isinstance(value, tuple):
        return f"`[{', '.join(map(str, value))}]`"
    return f"`{str(value).lower() if isinstance(value, bool) else value}`" if value != "" else "empty"


def section(title: str, group: type, prefix: str = "") -> str:
    lines = [f"\n### {title}\n", "| name | default | takes | live | meaning |", "|---|---|---|---|---|"]
    for name, rule in rules(group).items():
        default = shown(rule.default) + (f"; paper {shown(PRESETS['paper'][name])}" if name in PRESETS["paper"] else "")
        lines.append(f"| `{prefix}{name}` | {default} | {rule.allowed} | {'yes' * rule.live} | {rule.description} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    current = PAGE.read_text()
    tables = section("Model and adaptation", Settings) + section("Node", NodeSettings)
    wanted = current.partition(MARK)[0] + MARK + tables + section("Each camera", CameraSettings, "NAME.")
    if "--check" not in sys.argv:
        PAGE.write_text(wanted)
    elif wanted != current:
        sys.exit(f"{PAGE} is out of date; run {sys.argv[0]}")


if __name__ == "__main__":
    main()
