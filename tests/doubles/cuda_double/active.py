"""Which double is installed. Streams outlive any one of them, since programs cache streams."""

installed = []  # A stack, because a test has its own double even in a program that has one.


def double():
    if not installed:
        raise RuntimeError("The CUDA double has been removed, but something still uses it.")
    return installed[-1]
