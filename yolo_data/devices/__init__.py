"""Running on a device: choosing it, its memory and streams, and compiling loops for it."""
