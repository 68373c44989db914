site_name: hf-rlhf-ext
site_description: PPO, GRPO and RLOO with dense rewards, for Hugging Face Trainer and TRL
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
exclude_docs: "*.py"
hooks: [docs/reference/hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warnings: false }
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub makes, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Start: [first-run.md, extract.md, grpo.md, recipes.md]
  - Guides:
      - Rewards: [rewards.md, credit.md, checked-answers.md, instructions.md, imdb.md]
      - Reinforcement learning: [ppo.md, agents.md, algorithm.md, vllm.md]
      - Supervised training: [data.md, collators.md, sft.md, dpo.md, value-models.md, preferences.md, sampling.md]
      - Running: [scaling.md, performance.md, publishing.md, migrating.md]
  - Reference: [reference/settings.md, reference/api.md, reference/equations.md, glossary.md, architecture.md]
  - Results:
      - results/machines.md
      - results/credit.md
      - results/instructions.md
      - results/recipes.md
      - results/training.md
      - results/supervised.md
      - results/speed.md
      - results/memory.md
