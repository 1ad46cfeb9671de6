"""Reading files from drives, stores and archives, and the cache folder."""
