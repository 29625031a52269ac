"""Decodes what a caller sent, in any format or encoding, or says why it cannot be decoded.

The entry points are `decode_text`, `decode_image` and `decode_audio`. Nothing here knows about checkpoints.
"""
