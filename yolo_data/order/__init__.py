"""The order of batches: a rank's share of an epoch, the position in it, and its saved state."""
