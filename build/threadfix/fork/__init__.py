"""Keep the fork: edit a series as git commits, and write it back as patch files."""
