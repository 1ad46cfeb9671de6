"""Stage 3: decoded images, kept for as long as the plan needs them. It knows nothing of boxes."""
