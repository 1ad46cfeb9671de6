"""Tiles of large images, as rows of an Index."""
