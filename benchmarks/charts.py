"""One look for every chart."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

FOLDER = Path(__file__).parents[1] / "docs" / "charts"
# Okabe and Ito's colours, which stay apart for colour-blind readers. Trueact takes the first.
COLOURS = ("#0072B2", "#D55E00", "#E69F00", "#009E73", "#CC79A7", "#777777")

matplotlib.rcParams.update(
    {
        "axes.prop_cycle": matplotlib.cycler(color=COLOURS),
        "axes.spines.right": False,
        "axes.spines.top": False,
        "figure.constrained_layout.use": True,
        "font.size": 10,
        "legend.frameon": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "trueact",  # The same figures then give the same file.
    }
)


def save(figure: Figure, name: str, description: str, quick: bool = False) -> str:
    """Returns the Markdown that shows it."""
    if not quick:
        FOLDER.mkdir(exist_ok=True)
        figure.savefig(FOLDER / f"{name}.svg", facecolor="white", metadata={"Date": None})
    return f"![{description}](charts/{name}.svg)"
