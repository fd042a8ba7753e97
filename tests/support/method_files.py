"""A minimal method file for `--arm FILE.py`."""

MINIMAL_METHOD = """\
from ttme.methods import *

class Mine(Method):
    async def plan(self, step, parents):
        return [[Brief()] * self.context.candidates for _ in parents]
"""


def write_method_file(directory, source=MINIMAL_METHOD, name="mine.py"):
    """Write `source` to `directory / name`, and return that path as a string for the `arm` setting."""
    (directory / name).write_text(source)
    return str(directory / name)
