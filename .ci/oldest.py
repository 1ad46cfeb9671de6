"""Print a constraints file for pip, which pins each package to the lower bound in setup.py."""

import re
import runpy
from unittest import mock

OUR_OWN_TOOLS = ("dev", "docs")
LOWER_BOUND = re.compile(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)")


def pins():
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path("setup.py")
    declared = setup.call_args.kwargs
    requirements = list(declared["install_requires"])
    for extra, packages in declared["extras_require"].items():
        if extra not in OUR_OWN_TOOLS:
            requirements += packages
    bounds = filter(None, map(LOWER_BOUND.match, requirements))
    return sorted({f"{bound[1]}=={bound[2]}" for bound in bounds})


if __name__ == "__main__":
    print("\n".join(pins()))
