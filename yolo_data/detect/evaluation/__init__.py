"""Scoring any detector's output against the labels of a split."""
