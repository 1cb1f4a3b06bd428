site_name: longshard
site_description: Train sparse-attention models on very long sequences
strict: true
use_directory_urls: false  # so that the pages also open as files
hooks: [tools/site_hooks.py]
watch: [README.md, CHANGELOG.md, packages]
exclude_docs: __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the site fetches nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Use the dark theme}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Use the light theme}

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [packages/*/src]
          options:
            allow_inspection: false  # the sources are parsed, so the build needs no torch
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - concepts.md
      - tutorial.md
  - Training:
      - command.md
      - trainers.md
      - reinforcement.md
      - training.md
      - engine.md
      - dense-to-sparse.md
      - retrieval.md
      - serving.md
      - long-context.md
      - data.md
      - checkpoints.md
      - large-models.md
      - quantized.md
      - balancing.md
      - prediction.md
      - verify.md
  - Models:
      - models.md
      - deepseek-v4.md
      - hybrids.md
      - add-a-model.md
  - Building blocks:
      - styles.md
      - fully-shard.md
      - collectives.md
      - kernels.md
      - linear-attention.md
      - add-a-backend.md
      - porting.md
  - API reference:
      - Layers: api/index.md
      - cli: api/cli.md
      - integrations: api/integrations.md
      - data: api/data.md
      - planning: api/planning.md
      - train: api/train.md
      - models: api/models.md
      - moe: api/moe.md
      - dsa: api/dsa.md
      - context_parallel: api/context_parallel.md
      - fully_shard: api/fully_shard.md
      - storage: api/storage.md
      - collectives: api/collectives.md
      - dtensor: api/dtensor.md
      - kernels: api/kernels.md
  - Project:
      - performance.md
      - development.md
      - changelog.md
