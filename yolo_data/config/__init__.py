"""Config files and yacs nodes go in, and frozen, typed settings come out."""
