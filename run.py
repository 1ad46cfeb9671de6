"""The same as `yolo-data run`."""

import sys

from yolo_data.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
