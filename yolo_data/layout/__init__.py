"""How images and labels are laid out in a batch: the letterbox, levels, boxes and padding."""
