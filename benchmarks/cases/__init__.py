"""The cases of interfaces.py. A module's `CASES` maps names to functions of a `Bench`.

Such a function prepares its work and returns a `Comparison`, or None if a program is missing.
"""
