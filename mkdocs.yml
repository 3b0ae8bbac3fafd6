site_name: bnnkit
docs_dir: .  # so that links work alike here and in the repository
site_dir: site
# These rules cover the theme's files too, which lie in assets/.
exclude_docs: |
  *
  !/assets/**
  !/*.md
  !/docs/*.md
  !/docs/*.png
  !/benchmarks/README.md
  !/notebooks/*
  !/priors/*.md
  !/priors/*.png
  !/guides/*.md
  !/guides/*.png
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
hooks: [docs/hooks.py]
plugins:
  - search
  - same-dir
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      ignore: ["*.md", "*.py"]
      include_source: true
      no_prompt: true
      cache: false
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            show_bases: false
            show_attribute_values: false
            separate_signature: true
            docstring_section_style: list
            merge_init_into_class: true
            docstring_options: {warn_missing_types: false, returns_multiple_items: false}
            filters:
              - "!^_"
              # These serve other parts of bnnkit, and are no promise to users.
              - "!^(cholesky|correlation|for_tensor|restore|spread|width|with_cycles)$"
              - "!^(coupled_dim|given|is_unscaled|latent_correlation|names|options|predictive|site_centre)$"
              - "!^(targets|to_record|unexplained|weight_of_each_class|weighted_targets|without_empty_rows)$"
markdown_extensions:
  - admonition
  - toc: {toc_depth: 4}
  - pymdownx.highlight
  - pymdownx.superfences
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start: README.md
  - docs/tutorial.md
  - How to:
      - docs/tables.md
      - docs/your-data.md
      - docs/priors.md
      - docs/methods.md
      - docs/report.md
      - docs/convergence.md
      - docs/experiments.md
      - docs/predictions.md
      - docs/deployment.md
  - Reference:
      - docs/api.md
      - docs/models.md
      - docs/datasets.md
      - docs/sampling.md
      - docs/approximations.md
      - docs/diagnostics.md
      - docs/sweeps.md
      - docs/checkpoints.md
      - docs/file-format.md
      - docs/quality.md
      - docs/performance.md
      - docs/gpu.md
      - docs/coming-from.md
      - docs/architecture.md
  - Examples:
      - Notebooks:
          - notebooks/README.md
          - notebooks/1-first-bnn.ipynb
          - notebooks/2-reading-a-report.ipynb
          - notebooks/3-which-prior.ipynb
          - notebooks/4-wine.ipynb
          - notebooks/5-swag.ipynb
          - notebooks/6-calibration.ipynb
          - notebooks/7-rank1.ipynb
          - notebooks/8-in-pyro.ipynb
          - notebooks/9-penguins.ipynb
          - notebooks/10-bayesian-optimisation.ipynb
      - Studies of priors:
          - priors/README.md
          - priors/weights.md
          - priors/tails.md
          - priors/filters.md
      - Studies of methods:
          - guides/README.md
          - guides/methods.md
          - guides/nuts.md
          - guides/rank1.md
  - Development:
      - CONTRIBUTING.md
      - benchmarks/README.md
