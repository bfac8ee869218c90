"""Rewrite the parameter tables in docs/reference.md from the settings' declaration. --check only compares."""

import sys
from pathlib import Path
from typing import Any

from usp_ros.declare import Rule, rules
from usp_ros.node_settings import CameraSettings, NodeSettings
from usp_ros.settings import METHOD_SETTINGS, Settings

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
MARK = "<!-- scripts/write_reference.py writes the rest of this page. -->\n"


def shown(value: Any) -> str:
    if isinstance(value, tuple):
        return f"`[{', '.join(map(str, value))}]`"
    return f"`{str(value).lower() if isinstance(value, bool) else value}`" if value != "" else "empty"


def section(title: str, declared: dict[str, Rule], prefix: str = "") -> str:
    lines = [f"\n### {title}\n", "| name | default | takes | live | meaning |", "|---|---|---|---|---|"]
    for name, rule in declared.items():
        default = shown(rule.default) + ("" if rule.paper is None else f"; paper {shown(rule.paper)}")
        lines.append(f"| `{prefix}{name}` | {default} | {rule.allowed} | {'yes' * rule.live} | {rule.description} |")
    return "\n".join(lines) + "\n"


def own(method: str) -> dict[str, Rule]:
    common = rules(Settings)
    return {name: rule for name, rule in rules(METHOD_SETTINGS[method]).items() if rule != common.get(name)}


def baselines() -> str:
    lines = ["\n### The baselines\n", "| method | its own settings, under either preset |", "|---|---|"]
    for method in METHOD_SETTINGS:
        if method != "usp" and own(method):
            lines.append(f"| `{method}` | {', '.join(f'`{n}` {shown(r.default)}' for n, r in own(method).items())} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    current = PAGE.read_text()
    tables = section("Model and adaptation", rules(Settings)) + section("Method usp", own("usp")) + baselines()
    tables += section("Node", rules(NodeSettings))
    wanted = current.partition(MARK)[0] + MARK + tables + section("Each camera", rules(CameraSettings), "NAME.")
    if "--check" not in sys.argv:
        PAGE.write_text(wanted)
    elif wanted != current:
        sys.exit(f"{PAGE} is out of date; run {sys.argv[0]}")


if __name__ == "__main__":
    main()
