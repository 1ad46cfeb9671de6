"""Where files lie: the cache folder, and the archives and synthetic data that it holds."""
