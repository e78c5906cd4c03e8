# `make docs` builds the site into build/site, and fails on any warning.
site_name: cibext
site_dir: build/site
use_directory_urls: false  # the site then works from the file system, without a server
hooks: [docs/site/hooks.py]
watch: [README.md, CONTRIBUTING.md, cibext, examples]

# This theme comes with MkDocs, fonts included. Pygments colours the code, as highlight.js would need a CDN.
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3
extra_css: [pygments.css, docs/site/style.css]

# Paths start at the repository's root: see hooks.py.
nav:
  - Home: README.md
  - Add it to your training:
      - Training loops and trainers: docs/training.md
      - Backbones and taps: docs/backbones.md
      - Coming from the papers' code: docs/migrating.md
      - Split words and consistency: docs/robustness.md
      - D-VQA: docs/dvqa.md
      - What the methods changed: docs/evidence.md
      - Estimators and beta: docs/estimators.md
      - Critics: docs/critics.md
      - The maths: docs/maths.md
      - The ops: docs/ops.md
  - Benchmark it:
      - Benchmarks: docs/benchmarks.md
  - Build it:
      - Building: docs/building.md
      - CUDA: docs/cuda.md
  - The optional VQA toolkit:
      - First steps: docs/start.md
      - Training and predicting: docs/vqa.md
      - Data: docs/vqa-data.md
      - Generative models: docs/vqa-generative.md
      - Scoring: docs/vqa-scoring.md
      - Audits and sweeps: docs/audit.md
      - Plots: docs/vqa-plots.md
      - The papers' tables: docs/vqa-tables.md
  - Reference:
      - API reference: docs/reference.md
      - Commands: docs/commands.md
      - Glossary: docs/glossary.md
      - Changelog: CHANGELOG.md
  - Contributing:
      - Changes and releases: CONTRIBUTING.md
      - Architecture: docs/architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: "#"
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }  # the anchors that GitHub makes

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/site/docstrings.py]
            docstring_section_style: list
            filters: public
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            show_signature_annotations: true
            show_root_heading: true
            show_root_members_full_path: true
            show_bases: false
            show_source: false
