"""Records traffic as lengths, timestamps and keyed hashes, for `simulate` to replay."""
