"""Print, as constraints for pip, the lowest version of each dependency that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
EXTRAS = {extra: listed for extra, listed in PROJECT["optional-dependencies"].items() if extra != "test"}

if __name__ == "__main__":
    for requirements in (PROJECT["dependencies"], *EXTRAS.values()):
        for requirement in requirements:
            name, floor = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
            print(f"{name}=={floor}")
