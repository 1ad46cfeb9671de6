"""Small tools that any part may use: messages, progress, limits and text files."""
