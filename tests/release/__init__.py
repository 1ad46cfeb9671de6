"""Holds every commit to the releases: their programs keep working, and what they stored opens.

These tests use only what users have: public names, commands, files and the network. So a change of
the package's insides is never a reason to edit them, or to record their files again.
"""

from pathlib import Path

GOLDEN = Path(__file__).parent / "0.2.0"
# Caches and pickles hold absolute paths, so they are recorded in a folder with a known name.
RECORDED_IN = Path("/tmp/yolo-data-release")
