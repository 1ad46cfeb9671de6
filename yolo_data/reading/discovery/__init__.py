"""How files are laid out in a dataset's folders, whatever the format of its labels."""
