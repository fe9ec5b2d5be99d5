# The config groups, in the order in which they are merged. compose.py makes the choices; schema.py has the defaults.
defaults:
  - model: null
  - hardware: null
  - draft: null
