PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Each stands for an install with the extra of that name.
EVAL := $(VENV)/.installed-eval
DEV := $(VENV)/.installed-dev

.PHONY: run test lint bench gpu install

run: $(EVAL)
	$(BIN)/python run.py --config configs/inference-yolov4p5.yaml model.micro_batch_size 8 $(ARGS)

test: $(DEV)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(EVAL)
	$(BIN)/yolo-data bench $(ARGS)

# Every GPU test and benchmark: make gpu DATA=path/to/coco128
gpu: $(DEV)
	$(if $(DATA),,$(error Name a dataset of photographs: make gpu DATA=path/to/data))
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No GPU.')"
	$(BIN)/python -m pip install --editable '.[gpu]' ultralytics
	@# Ultralytics brings the OpenCV that needs libGL, and it overwrites ours.
	$(BIN)/python -m pip uninstall --yes opencv-python
	$(BIN)/python -m pip install --force-reinstall --no-deps opencv-python-headless
	$(BIN)/python benchmarks/stages.py "$(DATA)" --device cuda --only kernel_alone four_cores scaling
	$(BIN)/python benchmarks/versus_ultralytics.py "$(DATA)" --device cuda --trials 3
	$(BIN)/python benchmarks/versus_ultralytics.py "$(DATA)" --device cuda --trials 3 --cache device
	$(BIN)/python benchmarks/training_epoch.py "$(DATA)" --device 0
	$(BIN)/python -m pytest

install: $(DEV)

$(VENV)/.installed-%: setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@
