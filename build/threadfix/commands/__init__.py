"""One module per subcommand. Each has `add_arguments(parser)` and `run(args) -> int`."""
