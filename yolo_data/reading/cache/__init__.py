"""The label cache, which spares a dataset that has not changed a second scan."""
