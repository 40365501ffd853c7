"""Read the logits that `llama-perplexity --kl-divergence-base FILE` saves, and compute the KL between two such files.

llama-perplexity can print the KL itself, but on a busy machine it sometimes exits before its last lines are out.
"""

import numpy as np


def read_logits(path):
    """The tokens, and a record for each scored position: the second half of each chunk."""
    header = np.fromfile(path, [("magic", "S8"), ("sizes", "<i4", 3)], count=1)
    assert header["magic"] == b"_logits_"
    context, vocabulary, chunks = header["sizes"][0].tolist()
    tokens = np.fromfile(path, "<i4", count=chunks * context, offset=header.nbytes)
    fields = [("step", "<f4"), ("floor", "<f4"), ("codes", "<u2", vocabulary), ("padding", "<u2", vocabulary % 2)]
    positions = chunks * (context - 1 - context // 2)
    return tokens, np.memmap(path, fields, "r", offset=header.nbytes + tokens.nbytes, shape=positions)


def mean_kl(reference_path, actual_path):
    """In nats per token."""
    (tokens, reference), (actual_tokens, actual) = read_logits(reference_path), read_logits(actual_path)
    np.testing.assert_array_equal(actual_tokens, tokens)
    total = 0.0
    for pair in zip(reference, actual, strict=True):
        log_p, log_q = (record["floor"] + record["step"] * record["codes"].astype(np.float64) for record in pair)
        # The file raises everything to 16 below the top logit, so llama.cpp leaves these tokens out too.
        total += np.sum(np.exp(log_p) * (log_p - log_q), where=log_p > -16)
    return float(total / len(reference))
