"""Each subcommand's arguments and help. They import the rest only when they run."""
