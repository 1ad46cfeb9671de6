"""The rules that labels must meet, whichever format they come from."""
