"""Small tools that any part may use: messages, progress, threads and limits."""
