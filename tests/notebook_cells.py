"""Run a notebook's cells with no Jupyter. As a script, it runs each notebook that is named."""

import __future__

import json
import re
import sys
from pathlib import Path


def code_cells(path):
    "The source of each code cell. A `%pip` line, which only Colab reaches, becomes `pass`."
    cells = json.loads(Path(path).read_bytes())["cells"]
    sources = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    return [re.sub(r"(?m)^( *)%pip .*", r"\1pass", source) for source in sources]


def run_cells(sources):
    "Run them in order, and return the names that they define."
    names = {"__name__": "__main__"}
    for number, source in enumerate(sources, 1):
        exec(compile(source, f"code cell {number}", "exec", __future__.annotations.compiler_flag), names)
    return names


if __name__ == "__main__":
    for path in sys.argv[1:]:
        run_cells(code_cells(path))
        print("ran", Path(path).name)
