"""Measure latency, rate and memory beside the stock implementations.

It times a B0 and a B5 shape with random weights, or the checkpoint named by --model. It needs no ROS.
"""

import argparse
from typing import Any

from usp_ros.cli import options as shared

_HEADLINES = (
    "forward_vs_stock",
    "forward_vs_best_peer",
    "int8_vs_best_peer",
    "step_vs_learn_all",
    "step_vs_plain_paper",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", choices=("b0", "b5"), help="Time only this one. Default: both, with B5's speed-ups.")
    parser.add_argument(
        "--seconds", type=shared.positive(float), default=60, help="Of turns for each, at least three. Default: 60."
    )
    shared.add_json(parser)
    shared.add_model(parser, model="random weights", size="960x540")


def run(options: argparse.Namespace) -> None:
    from usp_ros.bench.speed import measure
    from usp_ros.files import write_json
    from usp_ros.model.checkpoint import load_checkpoint, random_checkpoint
    from usp_ros.settings import Settings

    chosen = shared.chosen(options)
    settings, models = Settings(**chosen), {}
    for name in [settings.model] if "model" in chosen else [options.shape] if options.shape else ["b0", "b5"]:
        checkpoint = load_checkpoint(name) if "model" in chosen else random_checkpoint(name)
        models[name] = measure(checkpoint, settings, options.seconds)
        print(f"{settings.method} (preset {settings.preset}) on {_describe(models[name])}\n", flush=True)
    if options.json:
        headlines = {"method": settings.method, "preset": settings.preset, "shape": name}
        write_json(options.json, headlines | {key: models[name][key] for key in _HEADLINES} | {"models": models})


def _describe(result: dict[str, Any]) -> str:
    from usp_ros.bench.results import figure, table

    def ratio(key: str) -> str:
        return "null" if result[key] is None else f"{result[key]:.2f}x"

    rows = [
        [name, figure(time["p50_ms"]), figure(time["p99_ms"]), str(time["samples"])]
        if time
        else [name, "null", "-", "0"]
        for name, time in result["times"].items()
    ]
    return (
        f"{result['model']} at {result['size']}; {result['hardware']}, {result['precision']}, {result['engine']}\n"
        f"{table([['what', 'p50 ms', 'p99 ms', 'samples'], *rows])}\n"
        f"frames a second: {result['masks_per_second']:.2f} masks, "
        f"{result['adapting_frames_per_second']:.2f} adapting; "
        f"peak memory {result['peak_memory_mb']:.0f} MB\n"
        f"forward: {result['forward_gflop']:.0f} GFLOP, {result['share_of_matmul_peak']:.0%} of the measured "
        f"matrix-product peak of {result['matmul_peak_gflops']:.0f} GFLOP/s\n"
        f"forward against stock fp32: {ratio('forward_vs_stock')}; against {result['best_peer']}: "
        f"{ratio('forward_vs_best_peer')}; in fp32 against {result['best_fp32_peer']}: "
        f"{ratio('fp32_forward_vs_best_peer')}\n"
        f"int8 against {result['best_peer_at_any_precision']}: {ratio('int8_vs_best_peer')}\n"
        f"whole frame against learn all: {ratio('step_vs_learn_all')}; "
        f"against the plain paper step: {ratio('step_vs_plain_paper')}"
    )
