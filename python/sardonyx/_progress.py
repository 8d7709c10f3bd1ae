"""Progress bars for long work. They show in a terminal or a notebook with widgets, and then vanish."""

import importlib.util

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def progress_bar() -> Progress:
    console = Console(stderr=True)
    is_seen = importlib.util.find_spec("ipywidgets") if console.is_jupyter else console.is_terminal
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(
        *columns,
        console=console,
        transient=True,
        disable=not is_seen,
        redirect_stdout=False,
        refresh_per_second=4,
    )
