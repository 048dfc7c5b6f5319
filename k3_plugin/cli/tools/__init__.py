"""The subcommands' work, a package each, and what they share. No server imports these."""
