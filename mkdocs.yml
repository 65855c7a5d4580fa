site_name: mmists
site_description: Forecasts for irregularly sampled time series, with MM-ISTS in JAX and Flax
use_directory_urls: false  # so that site/index.html works without a server

nav:
  - index.md
  - quickstart.md
  - tables.md
  - guide.md
  - paths.md
  - history.md
  - reference.md
  - api.md
  - method.md
  - results.md
  - service.md
  - operations.md
  - architecture.md

theme:
  name: material
  font: false

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            heading_level: 3
            members_order: source
            show_root_full_path: false
            show_root_heading: true
            show_source: false

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
