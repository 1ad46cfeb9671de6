"""Making one Index from another, with fewer images or other classes. No image is copied."""
