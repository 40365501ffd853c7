"""From files, data sets and strings to samples of tokens. Nothing here needs torch."""
