"""What batches are built with: the letterbox, levels and padding, and marks for their pictures."""
