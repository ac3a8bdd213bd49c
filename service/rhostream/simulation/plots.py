"""Plots of learning curves."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from rhostream.simulation.comparison import LearningCurve, compute_mean_and_margin


def plot_curves(
    path: Path,
    title: str,
    curves_by_learner: dict[str, list[LearningCurve]],
    optimum: float | None,
    reward_unit: str,
) -> None:
    """Plot each learner's mean curve over its seeds, with a 95% confidence band."""
    panels = {"mean_reward": f"earned while learning, {reward_unit}"}
    if next(iter(curves_by_learner.values()))[0][0].greedy_gain is not None:
        panels["greedy_gain"] = "exact gain of the greedy policy"
    figure = Figure(figsize=(5.5 * len(panels) + 1, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (field, label) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for learner, curves in curves_by_learner.items():
            steps = [point.step_count for point in curves[0]]
            bands = [
                compute_mean_and_margin(getattr(point, field) for point in points)
                for points in zip(*curves, strict=True)
            ]
            mean, margin = np.array([band or (np.nan, np.nan) for band in bands]).T
            (line,) = axes.plot(steps, mean, label=learner)
            axes.fill_between(
                steps, mean - margin, mean + margin, color=line.get_color(), alpha=0.15
            )
        if optimum is not None:
            axes.axhline(optimum, color="black", linestyle="--", linewidth=1, label="optimum")
        axes.set(xlabel="steps", ylabel=label)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
    figure.axes[0].legend()
    figure.savefig(path, dpi=110)
