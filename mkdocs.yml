# `make docs` writes docs/reference/, and then builds this into site/.
site_name: hf-rlft
# So that the site opens from file://.
use_directory_urls: false

theme:
  name: readthedocs
  # It would come from a CDN. Pygments colours the code instead.
  highlightjs: false
  navigation_depth: 2
extra_css: [site.css]

# Under --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - def_list
  - toc: {permalink: true}
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

# MkDocs' search is left out, since it needs a server.
plugins:
  - mkdocstrings:
      enable_inventory: false
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            filters: ["!^_", "^__call__$"]
            inherited_members: [from_pretrained, save_pretrained]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            line_length: 100

nav:
  - Home: index.md
  - Tutorials:
      - Your TRL script: tutorials/trl.md
      - Your motion captures: tutorials/captures.md
      - Your environment: tutorials/environment.md
  - Trainers:
      - grpo.md
      - ppo.md
      - rewards.md
      - grammars.md
      - vllm.md
      - scaling.md
  - Systems:
      - text.md
      - motion.md
      - motion-data.md
      - motion-requests.md
      - motion-language.md
      - motion-app.md
      - summarization.md
      - dialog.md
      - online_dt.md
      - geo.md
  - Running:
      - runs.md
      - python.md
      - files.md
      - results.md
      - troubleshooting.md
      - architecture.md
  - Reference:
      - The command: reference/command.md
      - Metrics: reference/metrics.md
  - Keys:
      - Every recipe: reference/keys/recipe.md
      - Trainers: reference/keys/trainers.md
      - Text: reference/keys/text.md
      - Motion: reference/keys/motion.md
      - Summarization: reference/keys/summarization.md
      - Visual dialog: reference/keys/dialog.md
      - Online DT: reference/keys/online_dt.md
      - Geo-localization: reference/keys/geo.md
  - API:
      - hf_rlft: reference/api/core.md
      - hf_rlft.text: reference/api/text.md
      - hf_rlft.motion: reference/api/motion.md
      - hf_rlft.summarization: reference/api/summarization.md
      - hf_rlft.dialog: reference/api/dialog.md
      - hf_rlft.online_dt: reference/api/online_dt.md
      - hf_rlft.geo: reference/api/geo.md
