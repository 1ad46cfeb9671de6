"""One reader for each format of labels, and the rules that tell which one a dataset has."""
