"""Holds every commit to the releases: their programs keep working, and what they stored opens.

These tests use only what users have: public names, commands and files. So a change of
the package's insides is never a reason to edit them, or to record their files again.
"""

from pathlib import Path

GOLDEN = Path(__file__).parent / "0.2.0"
