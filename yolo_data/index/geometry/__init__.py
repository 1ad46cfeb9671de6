"""The outlines and keypoints of objects, which only tasks other than detection need."""
