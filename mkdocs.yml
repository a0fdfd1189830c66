site_name: safecoll
site_description: Safe torch.distributed collectives
use_directory_urls: false
exclude_docs: |
  requirements.txt
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members: false
            docstring_options: { warnings: false }

validation:
  anchors: warn
  omitted_files: warn

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Five failures: examples/README.md
      - Trainers: trainers.md
  - Right values:
      - Guarantees: guarantees.md
      - The audit: audit.md
      - Sharp edges: sharp-edges.md
      - NCCL: nccl.md
  - Finding faults:
      - Hangs and slow jobs: debugging.md
      - How the checks act: checks.md
      - Silent faults: silent-faults.md
      - Reports in your tools: reports.md
  - Writing code:
      - Helpers: helpers.md
      - Testing: testing.md
      - For library authors: library-authors.md
  - Reference:
      - API and settings: api.md
      - Functions: reference.md
      - What safecoll changes: footprint.md
      - Benchmarks: benchmarks.md
      - Internals: internals.md
