"""The picture of a job's learning curves."""

import io
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from psrpc.training.journal import TITLES, Epoch


def draw_curves(history: Sequence[Epoch], chosen: int, loss: str, test: dict[str, float]) -> bytes:
    """A PNG with one panel for the metric `loss`, and one for each other metric that validation followed."""
    first = [epoch for epoch in history if not epoch.refit]
    refit = [epoch for epoch in history if epoch.refit]
    metrics = list(dict.fromkeys([loss, *first[0].validation]))
    figure = Figure(figsize=(1 + 4.2 * len(metrics), 3.8), layout="constrained")
    for place, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(1, len(metrics), place)
        curves = [
            ("validation", "C1", {e.number: e.validation[metric] for e in first if metric in e.validation})
        ]
        if metric == loss:
            curves.append(("training", "C0", {e.number: e.loss for e in first}))
            curves.append(("training, refit on all rows", "C9", {e.number: e.loss for e in refit}))
        for label, color, points in curves:
            if points:
                axes.plot(list(points), list(points.values()), ".-", color=color, label=label)
        if metric in test:
            axes.plot(chosen, test[metric], "*", color="C2", markersize=12, label="test, final model")
        axes.axvline(chosen, color="gray", linestyle=":")
        axes.set(xlabel="epoch", title=TITLES[metric], xlim=(0.5, max(len(first), len(refit)) + 0.5))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(picture := io.BytesIO(), format="png", dpi=120)
    return picture.getvalue()
