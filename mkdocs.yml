site_name: kernels_jax
strict: true
theme: readthedocs
nav:
  - index.md
  - choosing.md
  - kernels.md
  - losses.md
  - observations.md
  - gaussian_processes.md
  - gradients.md
  - selection.md
  - selection_method.md
  - tables.md
  - scale.md
  - gpu.md
  - failures.md
  - saving.md
  - sklearn.md
  - maths.md
  - theory.md
  - benchmarks.md
  - architecture.md
  - api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            docstring_options: { warn_missing_types: false }
