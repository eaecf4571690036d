"""How a result shows itself at a prompt and in a notebook."""

import importlib


class Shown:
    """A result that shows the screen that its command prints."""

    def __repr__(self) -> str:
        return self._screen(as_html=False)

    def _repr_html_(self) -> str:
        return self._screen(as_html=True)

    def _screen(self, as_html: bool) -> str:
        # Looked up by name, since the screens are built on the results and need Rich.
        return str(importlib.import_module("opcheck.cli.render.notebook").screen_of(self, as_html))
