"""One module per command. Each imports its slow dependencies lazily, to keep start-up time low."""
