"""Image files: their headers, and the libraries that decode them."""
