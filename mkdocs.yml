site_name: Reinforge
strict: true
# Plain .html links let the site be read from the disk, without a server.
use_directory_urls: false

theme:
  name: readthedocs
  # The theme would load highlight.js from another host. Pygments colours the code at build time instead.
  highlightjs: false
  navigation_depth: 2
extra_css: [site.css]

markdown_extensions:
  - codehilite: {noclasses: true, guess_lang: false}
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Get started:
      - tutorial.md
      - training.md
      - notebooks.md
      - migrating.md
      - troubleshooting.md
  - Beat what you have:
      - baselines.md
      - constraints.md
      - comparing.md
  - Connect an env:
      - environments.md
      - ecosystem.md
      - tensor-envs.md
      - external.md
      - multi-agent.md
      - games.md
  - Shape the policy:
      - policies.md
      - sets.md
      - language.md
  - Choose an algorithm:
      - algorithms.md
      - algorithms/ppo.md
      - algorithms/dqn.md
      - algorithms/sac.md
      - algorithms/qmix.md
      - algorithms/dreamer.md
      - algorithms/alphazero.md
      - algorithms/offline.md
      - algorithms/grpo.md
      - exploration.md
  - Learn from logs:
      - logs-to-production.md
      - offline.md
      - estimating.md
  - Run and deploy:
      - runs.md
      - scaling.md
      - deploying.md
  - Extend Reinforge:
      - extending.md
      - capture.md
      - architecture.md
      - contracts.md
  - Look something up:
      - Python API: reference/python.md
      - Settings: reference/settings.md
      - Algorithm settings: reference/algorithms.md
      - Built-in parts: reference/parts.md
      - Commands: reference/commands.md
      - limits.md
      - benchmarks.md
