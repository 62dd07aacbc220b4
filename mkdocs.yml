site_name: gradops
theme: readthedocs
strict: true
hooks: [tools/docs_home_page.py]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            filters: ["!^_"]
            heading_level: 3
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - Getting started:
      - nan.md
      - wrong.md
      - recipes.md
      - fuse.md
      - scan.md
      - roots.md
  - Existing models:
      - patch.md
      - audit.md
      - formulas.md
      - compile.md
  - The ops:
      - behaviour.md
      - reductions.md
      - layers.md
      - linalg.md
      - spectral.md
      - gamma.md
      - special.md
      - inplace.md
      - jacobians.md
      - headers.md
  - Reference:
      - speed.md
      - accuracy.md
      - limits.md
      - api.md
      - libraries.md
      - benchmarks.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - building.md
      - cuda.md
      - architecture.md
      - adding-an-op.md
