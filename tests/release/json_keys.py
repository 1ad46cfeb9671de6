"""The keys of a JSON document, at every depth, with the types of their values."""

_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", type(None): "null"}


def types_by_key(value, key=""):
    """Give keys such as `.splits.train.notes[].kind`. A list is known by its first item."""
    if isinstance(value, dict):
        found = {key: "object"}
        for name, item in value.items():
            found.update(types_by_key(item, f"{key}.{name}"))
        return found
    if isinstance(value, list):
        return {key: "array", **(types_by_key(value[0], f"{key}[]") if value else {})}
    return {key: _TYPES[type(value)]}


def lost(released, document):
    """Return the released keys that a document lacks, or holds with another type."""
    found = types_by_key(document)
    return {key: kind for key, kind in released.items() if found.get(key) != kind}
