site_name: Headrace
site_dir: site
use_directory_urls: false # so that the site also opens from a folder
strict: true
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md]
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: readthedocs
  highlightjs: false # it would be loaded from the network
  navigation_depth: 2
extra_css: [docs/style.css]

# Paths are from the repository's root: see `on_files` in the hooks.
nav:
  - Quick start: README.md
  - Tutorial: docs/tutorial.md
  - Train:
      - docs/environments.md
      - docs/batched.md
      - docs/remote.md
      - docs/training.md
      - docs/configuration.md
      - docs/games.md
      - docs/datasets.md
      - docs/sparse.md
      - docs/extending.md
  - Run:
      - docs/monitoring.md
      - docs/evaluation.md
      - docs/sweeps.md
      - docs/failures.md
      - docs/scaling.md
      - docs/deployment.md
  - Replay alone:
      - docs/replay.md
      - docs/sdk.md
      - docs/protocol.md
  - Coming from:
      - Stable-Baselines3 or CleanRL: docs/stable-baselines3.md
      - Reverb or RLlib: docs/migrating.md
  - Reference:
      - docs/reference/settings.md
      - docs/reference/commands.md
      - docs/reference/translations.md
      - docs/reference/api.md
      - docs/reference/agent.md
      - docs/reference/client.md
  - The project:
      - docs/benchmarks.md
      - docs/architecture.md
      - docs/contributing.md
      - CHANGELOG.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.cache/manual] # the hooks link the packages there
          options:
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_toc_entry: false
            show_source: false
            docstring_section_style: list
