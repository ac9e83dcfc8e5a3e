site_name: nnjax
site_description: Low-precision training in JAX, for models that ship to devices.
use_directory_urls: false  # so that site/index.html also works without a server

nav:
  - Home: index.md
  - install.md
  - Train:
      - starter.md
      - command.md
      - experiments.md
      - data.md
      - recordings.md
      - sound.md
      - pictures.md
      - sensors.md
      - augmentation.md
      - models.md
      - layers.md
      - training.md
      - metrics.md
      - transfer.md
      - memory.md
      - faults.md
      - scale.md
      - notebooks.md
  - Ship:
      - compress.md
      - microcontrollers.md
      - learning.md
      - export.md
      - streaming.md
      - importing.md
      - targets.md
  - Research:
      - research.md
      - functions.md
      - mixed-precision.md
      - formats.md
      - extending.md
  - Coming from:
      - Flax: flax.md
      - Keras: keras.md
      - NNTrainer: nntrainer.md
  - Reference:
      - glossary.md
      - reference/nnjax.md
      - reference/layers.md
      - reference/optim.md
      - reference/plot.md
      - reference/results.md
      - reference/commands.md
      - Config keys: reference/config.md
      - files.md
      - limits.md
      - kernels.md
      - gpu.md
  - Project:
      - benchmarks.md
      - architecture.md
      - developing.md

exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [README.md, nnjax]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Besides private names, the members that tests/public.py calls internal.
            filters: ["!^_(?!_call__)", "!^(limit|options|refilled|types|of|features|samples)$"]
            extensions: [docs/docstrings.py]
            docstring_options: {returns_multiple_items: false}
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            docstring_section_style: list
            separate_signature: true
            line_length: 88
            show_bases: false
            show_root_heading: true
            show_source: false
