"""Other people's files, to and from a Model."""
