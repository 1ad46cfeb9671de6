"""Stores of region features and tokenised text. None runs code from a file unless told to."""
