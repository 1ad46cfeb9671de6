"""What batches are built with and turned into: the letterbox, padding, adapters and pictures."""
