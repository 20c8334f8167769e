site_name: rollout
site_description: Fast, safe collection of reinforcement-learning experience
site_dir: build/site
use_directory_urls: false  # so that the pages also open from a folder
exclude_docs: |
  /requirements.txt
  *.py
  __pycache__/
hooks: [docs/hooks.py]
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /examples/

theme:
  name: material
  font: false  # or each page would load fonts from Google
  features: [content.code.copy, navigation.footer, navigation.tabs]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light}

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences: {relaxed_headers: true}  # for "python numpy1"

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # from the source alone, with no build and no torch
            extensions: [docs/hooks.py:PageLinks]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters:
              - "!^_"
              - "^__(call|getitem|iter)__$"
              - "!^(of|join|with_unplayed|within|check_set_state)$"  # for internal use
            group_by_category: false
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Start:
      - Contents: index.md
      - Tutorial: tutorial.md
      - concepts.md
      - choosing.md
      - install.md
      - examples.md
      - speed.md
  - Recipes:
      - Switching: recipes/switching.md
      - Normalising: recipes/normalising.md
      - Recurrent policies: recipes/recurrent.md
      - Off-policy learning: recipes/off-policy.md
      - Self-play: recipes/self-play.md
      - Pixels: recipes/pixels.md
      - JAX: recipes/jax.md
      - Slurm and resuming: recipes/slurm.md
      - Sweeps: recipes/sweeps.md
      - Debugging an env: recipes/debugging.md
  - Topics:
      - pool.md
      - rollouts.md
      - workers.md
      - envs.md
      - agents.md
      - entities.md
      - replacements.md
      - torch.md
      - cluster.md
      - command-line.md
      - datasets.md
      - guarantees.md
  - API reference:
      - reference/pool.md
      - reference/collector.md
      - reference/learning.md
      - reference/policies.md
      - reference/actors.md
      - reference/datasets.md
      - reference/runs.md
      - reference/drivers.md
      - reference/replacements.md
      - reference/errors.md
  - Internals:
      - architecture.md
      - dataset-format.md
      - developing.md
