site_name: yolo_data
site_description: A fast data pipeline for object detection, with boxes that are right
site_dir: build/site
use_directory_urls: false  # So that the site also works from a folder, without a server.
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
            separate_signature: true
            docstring_section_style: list
            # Arguments that belong together share one entry.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_"]

nav:
  - Home: index.md
  - install.md
  - Tutorial: tutorial.md
  - Training:
      - guides/ultralytics.md
      - guides/detr.md
      - guides/training-loops.md
      - guides/evaluation.md
      - guides/masks-and-poses.md
      - guides/augmentation.md
      - guides/multimodal.md
  - Data:
      - guides/choosing-data.md
      - guides/large-images.md
      - guides/deep-images.md
      - guides/remote-data.md
      - guides/your-own-source.md
  - Hardware:
      - guides/many-gpus.md
      - guides/gpu.md
      - guides/speed.md
      - guides/service.md
      - guides/ipu.md
  - Reference:
      - reference/terms.md
      - reference/loader.md
      - reference/batch.md
      - reference/evaluator.md
      - reference/commands.md
      - reference/config.md
      - reference/config-keys.md
      - reference/augmentation.md
      - reference/datasets.md
      - reference/formats.md
      - reference/shapes.md
      - reference/storage.md
      - reference/caches.md
      - reference/service.md
      - reference/graphcore.md
      - reference/yolov4.md
      - reference/multimodal.md
      - reference/api.md
      - reference/api-multimodal.md
  - Background:
      - performance.md
      - accuracy.md
      - architecture.md
      - design.md
