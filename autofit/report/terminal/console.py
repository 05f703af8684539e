"""The console that autofit prints on."""

import sys

from rich.console import Console


def plain_console(*, stderr: bool) -> Console:
    """Return a console that reads nothing as markup, since model names and error texts are the user's."""
    # A notebook gets plain lines on standard output. It would box each rich one, and paint standard error red.
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    return Console(
        stderr=stderr and not in_notebook,
        force_terminal=False if in_notebook else None,
        force_jupyter=False,
        markup=False,
        highlight=False,
        emoji=False,
    )
