"""Runs sequences on the engine model, with no clock."""


def run_until_idle(engine, *sequences):
    for sequence in sequences:
        engine.add_sequence(sequence)
    steps = []
    while engine.has_unfinished_sequences:
        steps.append(engine.step())
    return steps


def measure_cached_tokens(engine, sequence):
    run_until_idle(engine, sequence)
    return sequence.cached_tokens
