"""The `luce` command. Each subcommand is a thin module with `add_arguments(parser)` and `run(args)`.

The shell completes a subcommand's first word from its `ACTIONS`, and later ones with the values of the setting `NAMES`.
"""
