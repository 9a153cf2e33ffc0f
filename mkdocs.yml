site_name: recombo
site_dir: build/site
strict: true
# The built site then also opens from disk.
use_directory_urls: false
exclude_docs: "*.py*"

nav:
  - Overview: index.md
  - Guides:
      - recognise.md
      - cluster.md
      - tuning.md
      - reproduce.md
      - pytorch.md
  - Further guides:
      - deployment.md
      - outcomes.md
      - imagine.md
      - finetuning.md
      - large-grids.md
      - extending.md
  - Reference:
      - api.md
      - own-data.md
      - settings.md
      - pipeline.md
  - Background:
      - method.md
      - paper.md
      - results.md
      - performance.md
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # Otherwise every page loads fonts from Google.
  font: false
  features: [content.code.copy, navigation.sections]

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
          paths: [pipeline]
          options:
            docstring_style: numpy
            docstring_section_style: list
            extensions: [docs/runtime_docstrings.py]
            filters: ["!^_", "!^(stored|imagine_like|point_predictions|extra_repr)$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
