"""The `luce` command. Each subcommand is a thin module with `add_arguments(parser)` and `run(args)`."""
