"""Decodes what a caller sent, in any format or encoding, or says why it cannot be decoded.

The entry points are `decode_text`, `decode_image` and `decode_audio`. Nothing here knows about checkpoints.

    file_formats, base64_input   Identify a file by its first bytes, and take it out of base64 or a data: URL.
    image_files, colours         Open an image within the limits, and convert its pixels to sRGB.
    audio_containers             Splits joined recordings, and corrects the lengths in their headers.
    mpeg_frames, audio_tags      Do the same for MP3, and skip the tags around a recording.
"""
