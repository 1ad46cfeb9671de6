import sys

from yolo_data.cli import main

sys.exit(main())
