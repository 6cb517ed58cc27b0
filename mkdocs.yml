site_name: qcore
site_dir: build/site
theme: readthedocs
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start: index.md
  - What you have:
      - classifiers.md
      - detectors.md
      - text-encoders.md
      - language-models.md
      - gguf.md
      - mlx.md
      - browser.md
      - phones.md
      - npus.md
      - training.md
  - Concepts:
      - concepts.md
      - data.md
      - recipes.md
      - accuracy.md
      - tuning.md
      - equalize.md
      - targets.md
      - machines.md
      - python.md
      - pytorch.md
  - Extending:
      - plugins.md
      - plugin-rounding.md
      - plugin-backend.md
      - plugin-frontend.md
      - architecture.md
      - CONTRIBUTING.md
  - Look up:
      - migrating.md
      - CHANGELOG.md
      - benchmarks.md
  - Reference:
      - reference.md
      - reference/commands.md
      - reference/recipes.md
      - reference/passes.md
      - reference/observers.md
      - reference/backends.md
      - reference/frontends.md
      - reference/readers.md
      - reference/metrics.md
      - reference/formats.md
      - reference/operators.md
      - reference/limits.md
      - reference/python.md
      - reference/libraries.md
      - reference/hooks.md
