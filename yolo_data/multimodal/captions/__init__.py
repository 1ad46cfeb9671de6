"""Images with captions, in Arrow files."""
