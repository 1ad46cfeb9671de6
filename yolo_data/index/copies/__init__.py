"""Finding copies of an image: identical files, and near copies that show the same picture."""
