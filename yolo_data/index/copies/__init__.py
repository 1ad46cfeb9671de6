"""Finding near copies: thumbnails, hashes that propose pairs, and a comparison that decides."""
