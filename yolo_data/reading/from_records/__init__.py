"""`from_records`: an Index of the user's source, in which a record is a mapping for one image."""
