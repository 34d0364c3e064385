site_name: rl-training
site_dir: build/site
use_directory_urls: false  # so that pages open from a folder. Search needs `mkdocs serve`.
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: source/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # it would come from the network
extra_css: [site.css]

markdown_extensions:
  - admonition
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            heading_level: 3
            members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - Getting started:
      - first-run.md
      - python.md
      - step-wise.md
      - command-line.md
      - migrating.md
  - Your task:
      - environments.md
      - tensor-env.md
      - fmu.md
      - spaces.md
      - units.md
      - timing.md
      - wrappers.md
      - images.md
      - parallel.md
      - measures.md
      - limits.md
  - Existing data and agents:
      - logs.md
      - log-files.md
      - warm-start.md
  - Experiments:
      - checkpoints.md
      - studies.md
      - ray.md
      - reports.md
  - Deployment:
      - service.md
      - policy.md
      - export.md
  - Algorithms:
      - auto: algorithms/auto.md
      - algorithms/dqn.md
      - algorithms/n-step-dqn.md
      - algorithms/c51.md
      - algorithms/rainbow.md
      - algorithms/qr-dqn.md
      - algorithms/iqn.md
      - algorithms/td3.md
      - algorithms/sac.md
      - algorithms/td7.md
      - algorithms/recurrent.md
      - algorithms/offline.md
  - Your own algorithm:
      - scripts.md
      - extending.md
      - compilation.md
  - Reference:
      - configuration.md
      - api/managed.md
      - api/agents.md
      - api/algorithms.md
      - api/parts.md
      - performance.md
      - precision.md
      - results.md
      - platforms.md
      - changelog.md
  - Development:
      - contributing.md
      - architecture.md
