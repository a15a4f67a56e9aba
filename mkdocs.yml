# Run as `python -m zensical`, so that docs/site_markdown.py can be imported.
site_name: jaxstab
strict: true
exclude_docs: |
  *.py
  __pycache__

theme:
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences: [{name: math, class: math, format: docs.site_markdown.formula}]
  - docs.site_markdown:ForSite
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            show_if_no_docstring: false
            filters: ["!^_"]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}

nav:
  - Start from your question: index.md
  - How good is my model?:
      - intervals.md
      - folds.md
      - metrics.md
      - survival.md
      - prediction.md
      - weights.md
      - comparing.md
      - results.md
  - I need a guarantee:
      - certificates.md
      - bounds.md
  - Learners and data:
      - learners.md
      - data.md
      - learners/pipelines.md
      - learners/glm.md
      - learners/m-estimators.md
      - learners/wide.md
      - learners/kernel-methods.md
      - learners/neighbours.md
      - learners/networks.md
      - learners/scikit-learn.md
  - Inside my training loop:
      - research.md
      - extending.md
      - precision.md
      - compiling.md
      - devices.md
  - Reproducing a paper:
      - mathematics.md
      - kutin-niyogi.md
      - simulation.md
  - Measurements:
      - coverage.md
      - benchmarks.md
  - Reference:
      - api.md
      - reference.md
      - architecture.md
