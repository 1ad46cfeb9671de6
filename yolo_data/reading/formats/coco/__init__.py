"""COCO's format, and LVIS's: one JSON file for each split."""
