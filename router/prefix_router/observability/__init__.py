"""Request statistics, cache miss attribution, findings, metrics and traffic recording."""
