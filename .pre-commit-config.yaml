# The same tools and versions as CI, by way of the same target.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
