"""Encoding, decoding and validation of the wire messages. No I/O."""
