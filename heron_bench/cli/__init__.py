"""The heron-bench command: a thin module per subcommand."""
