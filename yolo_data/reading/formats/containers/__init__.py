"""Formats whose images lie inside a few large files: tar shards and Parquet."""
