site_name: woulda
site_description: Causal bandits and causal reinforcement learning on one structural causal model
use_directory_urls: false  # so that site/index.html opens without a server; only its search needs `mkdocs serve`
exclude_docs: tools/
hooks: [docs/tools/generate.py]
watch: [woulda]

theme:
  name: readthedocs
  highlightjs: false  # it would come from the network
  navigation_depth: 2
extra_css: [manual.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: "#" }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/tools/doctests.py]
            docstring_style: google
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false, returns_named_value: false, warn_unknown_params: false }
            filters:
              - "!^_"
              - "^__init__$"
              # What the parts call on each other, and users do not.
              - "!^(carried|choices|constant_expressions|network|probe|start|start_network|system)$"
              - "!^(fingerprint|spelled_as|truth)$"
            inherited_members: true
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 100
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Quick start: index.md
  - Model a world:
      - Write a model: models.md
      - Ask it questions: queries.md
      - Graphs: graphs.md
      - Bounds: bounds.md
      - Transport and curricula: transport.md
      - Abstraction and latent causes: abstraction.md
      - Make it a problem: problems.md
      - Soft and mixed arms: arms.md
      - Several decisions: decisions.md
      - Sequential problems: sequential.md
      - Confound any environment: confound.md
  - Run experiments:
      - From your agent to a paper: paper.md
      - Experiments: experiments.md
      - Logs for agents: logs.md
      - A fresh instance in each run: instances.md
      - Results: results.md
      - Figures and tables for print: figures.md
      - Curves, and metrics of your own: metrics.md
      - Folders of results: folders.md
      - Long runs and saved agents: long-runs.md
      - More cores, and clusters: cluster.md
  - Choose an agent:
      - The agent auto: auto.md
      - Bandit agents: bandits.md
      - Learning from counterfactuals: policy-search.md
      - Imitation: imitation.md
      - Learn from confounded logs: offline-rl.md
      - Learn what holds in every domain: invariance.md
      - Add your own: add-an-agent.md
      - A loop of your own: own-loop.md
      - Gymnasium and Stable-Baselines3: gymnasium.md
  - Use logged data:
      - Tables: tables.md
      - Evaluate a policy: evaluate.md
      - Who benefits, and what to do: effects.md
      - Replay an episode: replay.md
      - Fit a model: fit.md
      - Learn a graph: discovery.md
  - Teach:
      - Lessons, play and pictures: teaching.md
  - Look up:
      - Catalogue of problems: catalogue.md
      - Catalogue of agents: agents.md
      - Reproductions: reproductions.md
      - Performance: performance.md
      - Glossary: glossary.md
      - Limits: limits.md
      - From other libraries: migrating.md
      - Architecture: architecture.md
      - API: api.md
