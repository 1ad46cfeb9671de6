"""The largest input that is read. Past these a file is refused, before it costs time or memory."""

IMAGE_PIXELS = 2**30  # OpenCV decodes no more.
# An image may decode to this many times its file's size, or to these bytes if they are more.
IMAGE_RATIO = 20_000  # A blank PNG reaches about 1,000, or 8,000 with one bit to a pixel.
IMAGE_BYTES = 2**27
BANDS = 16
SMALLEST_TILE = 32
TILES = 50_000_000
CLASSES = 100_000  # Without names, one stray number would otherwise make billions of them.
# For one object.
OUTLINE_POINTS = 100_000
MASK_PIXELS = 2**26
MASK_RUNS = 2**20
KEYPOINTS = 1000
# For one file.
LABEL_FILE_BYTES = 32_000_000  # The labels of one image.
LABEL_FILE_LINES = 1_000_000
LIST_BYTES = 1_000_000_000
JSON_BYTES = 2_000_000_000
INDEX_BYTES = 16_000_000_000  # Of exported shards, for about 50 million images.
XML_BYTES = 500_000_000  # A CVAT file, for many images.
YAML_BYTES = 1_000_000
MANIFEST_BYTES = 16_000_000  # A data.yaml, which may name all of CLASSES.
YAML_VALUES = 500_000  # Counting every use of an alias.
NESTING = 64  # In YAML and XML. JSON's is Python's recursion limit.
PATTERN_FILES = 100_000  # That braces may name, as in `train-{0000..0029}.tar`.
ARCHIVE_MEMBERS = 10_000_000
# An archive may unpack to this many times its size, or to these bytes if they are more.
ARCHIVE_RATIO = 100
ARCHIVE_BYTES = 1_000_000_000
