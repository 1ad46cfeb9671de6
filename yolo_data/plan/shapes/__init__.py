"""Carrying outlines and keypoints to the output, and what pastes cover of them.

The loops here take an outline as "rings": (n, 2) float64 points, in which each polygon repeats its
first point and is then followed by a row of NaNs. So any two neighbours without a NaN are an edge.
"""
