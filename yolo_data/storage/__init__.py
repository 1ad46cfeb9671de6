"""Reading files from drives, stores and archives, and keeping caches. Start at `files.Storage`."""
