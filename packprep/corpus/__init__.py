"""From users' files to lengths, and to tokens with random access."""
